"""The workloads of `step_time.py`. Run with a workload, a side and a file, it measures that side in this process."""

import json
import os
import resource
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from timing import Clock, now, step_config
from transformers import AutoTokenizer, PrinterCallback

import trl_ext
from trl_ext.data import word_problems

GROUP_SIZE, WARM_UP_TOKENS = 8, 64
FILLER = " Think about what the question asks, and then give a short answer."


@dataclass(frozen=True)
class Workload:
    title: str = ""
    target: float | None = None
    steps: int = 2
    """Timed, after one of warm-up."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 4
    prompt_tokens: int = 70
    new_tokens: int = 64
    micro_batch: int = 8
    half_equal: bool = True
    plugin: str | None = None
    lora: bool = False
    checkpointing: bool = False
    autocast: bool = False
    """Float32 weights under bfloat16 autocast. Otherwise bfloat16 weights, or float32 on a CPU without bfloat16."""
    static_cache: bool = False
    vllm: bool = False
    processes: int = 1

    def for_stock(self):
        """Stock TRL does the same work whatever the rewards are, and has no plugins."""
        return replace(self, title="", target=None, half_equal=True, plugin=None)


WORKLOADS = {
    "short": Workload("Prompts of about 70 tokens", 5),
    "none_equal": Workload("No group with equal rewards", 3, half_equal=False),
    "replay": Workload("Ours with RePO, the same 4 problems each step", plugin="Replay"),
    "ei": Workload("Ours with EI", plugin="ExpectedImprovement"),
    "long_prompts": Workload("Prompts of about 225 tokens", 8, prompt_tokens=225),
    "long_completions": Workload("Completions of up to 512 tokens", 3, steps=1, new_tokens=512),
    "lora": Workload("LoRA, rank 16 on every linear layer", 4, lora=True),
    "360m": Workload("SmolLM2-360M", 4, steps=1, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "checkpointing": Workload("Checkpointing, as in TRL's defaults", 4, checkpointing=True),
    "defaults": Workload(
        "TRL's default config: one group", 4, steps=1, prompts=1, half_equal=False, checkpointing=True, autocast=True
    ),
    "vllm": Workload("vLLM on both sides", 2, vllm=True),
    "two_processes": Workload("Two processes", 3, processes=2),
    "micro_batch_4": Workload("Micro-batch 4", micro_batch=4),
    "micro_batch_2": Workload("Micro-batch 2; stock with a static cache", micro_batch=2, static_cache=True),
}


def make_dataset(tokenizer, workload):
    rows = []
    for index, problem in enumerate(word_problems((workload.steps + 1) * workload.prompts)):
        prompt = problem["prompt"]
        while len(tokenize(tokenizer, prompt)) < workload.prompt_tokens - 7:
            prompt[0]["content"] += FILLER
        rows.append({"prompt": prompt, "is_equal": workload.half_equal and index % 2 == 0})
    return Dataset.from_list(rows[: workload.prompts] if workload.plugin == "Replay" else rows)


def tokenize(tokenizer, prompt):
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def make_config(workload, side, output_dir):
    settings = {"num_generations": GROUP_SIZE, "max_completion_length": workload.new_tokens, "shuffle_dataset": False}
    settings["gradient_checkpointing"] = workload.checkpointing
    if workload.static_cache and side == "stock":
        settings["cache_implementation"] = "static"
    if workload.vllm:
        settings |= {"use_vllm": True, "vllm_max_model_length": workload.prompt_tokens + workload.new_tokens + 64}
    rows = workload.prompts * GROUP_SIZE // workload.processes
    config = step_config(output_dir, workload.steps, rows, workload.micro_batch, workload.autocast or None, **settings)
    if workload.autocast:
        config.model_init_kwargs = None
    if workload.vllm and config.use_cpu:  # TRL has no setting for these, and the engine would take most of the memory
        from trl.generation import vllm_generation
        from vllm import _custom_ops

        _custom_ops._supports_onednn = False  # or stock's syncs miss a tied output layer
        engine = {"enforce_eager": True, "dtype": config.model_init_kwargs["dtype"], "kv_cache_memory_bytes": 2**29}
        vllm_generation.LLM = partial(vllm_generation.LLM, **engine)
        os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    return config


class Meter(Clock):
    """Times generation, and counts the tokens that enter the model during it and outside it."""

    def watch(self, trainer):
        self.phase, generate = "update", trainer._generate

        def timed(prompts):
            limit = trainer.max_completion_length
            if not trainer.use_vllm:
                trainer.generation_config.max_new_tokens = limit if len(self.steps) > 1 else min(limit, WARM_UP_TOKENS)
            self.phase, start = "generation", now()
            generated = generate(prompts)
            self.phase, self.steps[-1]["generation"] = "update", now() - start
            return generated

        def count(_module, inputs):
            self.add(f"{self.phase}_tokens", inputs[0].numel())
            self.add(f"{self.phase}_passes", 1)

        trainer._generate = timed
        trainer.model.get_input_embeddings().register_forward_pre_hook(count)
        trainer.add_callback(self)

    def add(self, name, count):
        self.steps[-1][name] = self.steps[-1].get(name, 0) + count

    def mean(self, name):
        return statistics.mean(step.get(name, 0) for step in self.steps[1:])


def measure(workload, side):
    meter = Meter()

    def reward(completion_ids, is_equal, **_):
        for ids, equal in zip(completion_ids, is_equal, strict=True):
            meter.add("sampled", len(ids))
            meter.add("trained", 0 if equal else len(ids))
        return [0.0 if equal else float(row % 2) for row, equal in enumerate(is_equal)]

    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    dataset = make_dataset(tokenizer, workload)
    options = {"processing_class": tokenizer}
    if workload.lora:
        options["peft_config"] = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    if workload.plugin:
        options["plugins"] = [getattr(trl_ext, workload.plugin)()]
    with tempfile.TemporaryDirectory() as output_dir:
        trainer_class = trl.GRPOTrainer if side == "stock" else trl_ext.GRPOTrainer
        trainer = trainer_class(workload.model, reward, make_config(workload, side, output_dir), dataset, **options)
        trainer.remove_callback(PrinterCallback)
        meter.watch(trainer)
        trainer.train()

    assert trainer.model.is_gradient_checkpointing == workload.checkpointing
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sums = {name: meter.mean(name) for name in ("generation_tokens", "update_tokens", "sampled", "trained")}
    sums["memory"] = (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host_peak) / 1e9
    totals = trainer.accelerator.reduce(torch.tensor([*sums.values()], device=trainer.accelerator.device), "sum")
    head = trainer.model.get_output_embeddings().weight
    return dict(zip(sums, totals.tolist(), strict=True)) | {
        "steps": [step["step"] for step in meter.steps[1:]],
        "step": meter.mean("step"),
        "generation": meter.mean("generation"),
        "update": meter.mean("step") - meter.mean("generation"),
        "generation_passes": meter.mean("generation_passes"),
        "update_passes": meter.mean("update_passes"),
        "prompt": statistics.mean(len(tokenize(tokenizer, prompt)) for prompt in dataset["prompt"]),
        "head_weights": head.numel(),
        "layer_weights": trainer.model.base_model.num_parameters(exclude_embeddings=True),
        "dtype": str(head.dtype).removeprefix("torch."),
    }


if __name__ == "__main__":
    fields, side, path = sys.argv[1:]
    result = measure(Workload(**json.loads(fields)), side)
    if os.environ.get("RANK", "0") == "0":
        Path(path).write_text(json.dumps(result))
