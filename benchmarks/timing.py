"""What the benchmarks of whole steps share."""

import statistics
import time

import torch
import trl
from transformers import PrinterCallback, TrainerCallback

import trl_ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINERS = {"stock": trl.GRPOTrainer, "ours": trl_ext.GRPOTrainer}
LABELS = {"stock": "Stock TRL", "ours": "trl-ext"}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(function, *args, **kwargs):
    """The result, and its seconds."""
    start = now()
    return function(*args, **kwargs), now() - start


class Clock(TrainerCallback):
    """Keeps figures for each step. Means leave out the first, which is warm-up."""

    def __init__(self):
        self.steps = []

    def on_step_begin(self, *args, **kwargs):
        self.steps.append({"start": now()})

    def on_step_end(self, *args, **kwargs):
        self.mark("step")

    def mark(self, name):
        """Note the seconds since this step began."""
        self.steps[-1][name] = now() - self.steps[-1]["start"]

    def add(self, name, count):
        self.steps[-1][name] = self.steps[-1].get(name, 0) + count

    def mean(self, name):
        return statistics.fmean(step.get(name, 0) for step in self.steps[1:])

    def times(self):
        """The reward function marks the end of generation, since every trainer calls it then."""
        step, generation = self.mean("step"), self.mean("generation")
        steps = [step["step"] for step in self.steps[1:]]
        return {"steps": steps, "step": step, "generation": generation, "update": step - generation}


def time_columns(times):
    seconds = {name.title(): f"{times[name]:.1f} s" for name in ("generation", "update")}
    return {"Step (range)": with_range(times["steps"], ".1f", " s"), **seconds}


def with_range(values, form, unit=""):
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{form}}{unit}{spread}"


def step_config(output_dir, steps, rows, micro_batch, bf16=None, config_class=trl.GRPOConfig, **settings):
    """For one step of warm-up and `steps` more. By default in bfloat16 where the hardware has it, else in float32."""
    if bf16 is None:
        bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    defaults = {
        "model_init_kwargs": {"dtype": "bfloat16" if bf16 else "float32"},
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return config_class(output_dir, bf16=bf16, max_steps=steps + 1, **defaults | settings)


def train(trainer, *callbacks):
    """Trains without printing, and returns each step's metrics."""
    trainer.remove_callback(PrinterCallback)
    for callback in callbacks:
        trainer.add_callback(callback)
    trainer.train()
    return [log for log in trainer.state.log_history if "reward" in log]
