"""What the benchmarks of whole steps share."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import trl
from transformers import TrainerCallback


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, *args, **kwargs):
        self.steps.append({"start": now()})

    def on_step_end(self, *args, **kwargs):
        self.mark("step")

    def mark(self, name):
        """Note the seconds since this step began."""
        self.steps[-1][name] = now() - self.steps[-1]["start"]


def step_config(output_dir, steps, rows, micro_batch, bf16=None, config_class=trl.GRPOConfig, **settings):
    """For one step of warm-up and `steps` more. By default in bfloat16 where the hardware has it, else in float32."""
    if bf16 is None:
        bf16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    return config_class(
        output_dir,
        model_init_kwargs={"dtype": "bfloat16" if bf16 else "float32"},
        bf16=bf16,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rows // micro_batch,
        max_steps=steps + 1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **{"gradient_checkpointing": False} | settings,
    )


def apart(function, *arguments):
    """Runs it in a process of its own, so that its memory and caches are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
