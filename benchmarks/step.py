"""Whole single-turn training steps of stock TRL and of trl-ext."""

import hashlib
import json
import os
import resource
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

import trl_ext
from trl_ext.data import word_problems

from . import roofline
from .processes import CommandFailed, megabytes, run_python
from .timing import LABELS, MODEL, TRAINERS, Clock, step_config, time_columns, train

WITH_LIMITS = ("short", "none_equal", "long_prompts", "long_completions", "360m")
GROUP_SIZE, WARM_UP_TOKENS = 8, 64
FILLER = " Think about what the question asks, and then give a short answer."


@dataclass(frozen=True)
class Workload:
    title: str = ""
    target: float | None = None
    steps: int = 2
    """Timed, after one of warm-up."""
    model: str = MODEL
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
    """Counts the tokens that enter the model during generation and after it, and keeps the warm-up short."""

    def watch(self, trainer):
        self.trainer = trainer
        trainer.model.get_input_embeddings().register_forward_pre_hook(self.count)

    def on_step_begin(self, *args, **kwargs):
        if not self.trainer.use_vllm:
            limit = self.trainer.max_completion_length
            self.trainer.generation_config.max_new_tokens = limit if self.steps else min(limit, WARM_UP_TOKENS)
        super().on_step_begin()

    def count(self, _module, inputs):
        phase = "update" if "generation" in self.steps[-1] else "generation"
        self.add(f"{phase}_tokens", inputs[0].numel())
        self.add(f"{phase}_passes", 1)


def measure(workload, side, path):
    meter = Meter()

    def reward(completion_ids, is_equal, **_):
        meter.mark("generation")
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
        trainer = TRAINERS[side](workload.model, reward, make_config(workload, side, output_dir), dataset, **options)
        meter.watch(trainer)
        train(trainer, meter)

    assert trainer.model.is_gradient_checkpointing == workload.checkpointing
    host_peak = megabytes(resource.getrusage(resource.RUSAGE_SELF)) * 2**20
    sums = {name: meter.mean(name) for name in ("generation_tokens", "update_tokens", "sampled", "trained")}
    sums["memory"] = (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else host_peak) / 1e9
    totals = trainer.accelerator.reduce(torch.tensor([*sums.values()], device=trainer.accelerator.device), "sum")
    head = trainer.model.get_output_embeddings().weight
    result = {
        **dict(zip(sums, totals.tolist(), strict=True)),
        **meter.times(),
        "generation_passes": meter.mean("generation_passes"),
        "update_passes": meter.mean("update_passes"),
        "prompt": statistics.mean(len(tokenize(tokenizer, prompt)) for prompt in dataset["prompt"]),
        "head_weights": head.numel(),
        "layer_weights": trainer.model.base_model.num_parameters(exclude_embeddings=True),
        "dtype": str(head.dtype).removeprefix("torch."),
    }
    if trainer.accelerator.is_main_process:
        path.write_text(json.dumps(result))


def measured(workload, side, python, folder):
    workload = workload.for_stock() if side == "stock" else workload
    path = folder / f"{side}-{hashlib.sha256(repr(workload).encode()).hexdigest()[:12]}.json"
    if not path.exists():
        launcher, variables = "", {}
        if workload.processes > 1:
            launcher = f"-m torch.distributed.run --nproc_per_node {workload.processes} --standalone"
            launcher += " --local_addr 127.0.0.1"
            variables["OMP_NUM_THREADS"] = str(max(os.cpu_count() // workload.processes, 1))
        run_python(partial(measure, workload, side, path), [python, *launcher.split()], **variables)
    return json.loads(path.read_text())


def rows(workload, results):
    for index, (side, r) in enumerate(results.items()):
        generated = "in vLLM" if workload.vllm else f"{r['generation_tokens']:,.0f}"
        yield {
            "Workload": "" if index else workload.title,
            "Trainer": LABELS[side],
            **time_columns(r),
            "Peak memory": f"{r['memory']:.1f} GB",
            "Mean lengths": f"{r['prompt']:.0f} + {r['sampled'] / (workload.prompts * GROUP_SIZE):.0f}",
            "Tokens forwarded": f"{generated}; {r['update_tokens']:,.0f}",
        }
    if (stock := results.get("stock")) and (ours := results.get("ours")):
        whole, generation, update = (stock[name] / ours[name] for name in ("step", "generation", "update"))
        is_met = whole >= (workload.target or 0) and ours["memory"] <= stock["memory"]
        verdict = f" (target {workload.target}x: {'met' if is_met else 'missed'})" if workload.target else ""
        parts = {"Generation": f"{generation:.1f}x", "Update": f"{update:.1f}x"}
        yield {"Trainer": "Speed-up", "Step (range)": f"**{whole:.1f}x**{verdict}", **parts}


def step(
    workloads: Sequence[Literal[*WORKLOADS]] = tuple(WORKLOADS),
    sides: Sequence[Literal[*TRAINERS]] = tuple(TRAINERS),
    model: str | None = None,
    steps: int | None = None,
    vllm_python: str | None = find_spec("vllm") and sys.executable,
    output_dir: Path | None = None,
):
    """Times whole training steps at equal settings, each side in processes of its own.

    --model and --steps replace each workload's own. --vllm_python names a Python that has vLLM. --output_dir keeps
    each measurement, so that a stopped run can go on. Empty that folder when the code changes.
    """
    changes = {name: value for name, value in {"model": model, "steps": steps}.items() if value}
    with_limits, failed = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = output_dir or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in workloads:
            workload = replace(WORKLOADS[name], **changes)
            if not (python := vllm_python if workload.vllm else sys.executable):
                print(f"{name} was not run: install vLLM, or pass `--vllm_python`.", file=sys.stderr)
                continue
            try:
                results = {side: measured(workload, side, python, folder) for side in sides}
            except CommandFailed as error:
                print(f"{name} failed:\n{error}", file=sys.stderr)
                failed.append(name)
                continue
            yield from rows(workload, results)
            if name in WITH_LIMITS and "ours" in results:
                with_limits[workload.title] = results["ours"]
    if with_limits:
        yield from roofline.table(with_limits)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
