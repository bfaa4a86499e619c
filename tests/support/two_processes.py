"""Launched by `test_processes.py`: runs one job under a launch config, and saves what each process saw."""

import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cpu_sharding
import torch
from accelerate import Accelerator
from against_stock import OURS, STOCK
from harness import build, checksum_reward, problems, train
from methods import FORMULAS, OPTIONS
from scripted import train_scripted
from tiny_models import make_tokenizer
from trl.chat_template_utils import qwen3_chat_template

from trl_ext import ExternalTraces, InputError, Plugin, Replay, VarianceFilter
from trl_ext.cli import main

# Six rows a process, so the second group straddles the two.
STRADDLING = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "dataset": problems().take(3)}
SAMPLED = {
    "dapo": {"beta": 0.2, "num_iterations": 2},
    "grpo": {"loss_type": "grpo", "max_tokens_per_pass": 15},
    "traces": {"loss_type": "dr_grpo", "num_iterations": 2, "plugins": [ExternalTraces()]}
    | {"dataset": problems(trace=["1", "22", "333", None]).take(3)},
    "replay": {"plugins": [Replay(), ExternalTraces()], "repetition_penalty": 1.1},
    "one_row": {"plugins": [ExternalTraces()], "score": lambda ids, flat: checksum_reward(ids, len(ids) != 4)},
}
FIXED = {
    "bnpo": {"loss_type": "bnpo"},
    "entropy": {"top_entropy_quantile": 0.5, "entropy_coef": 0.1},
    "stale": {"gradient_accumulation_steps": 1, "steps_per_generation": 2},
}


class OneRow(Plugin):
    def shape(self, groups):
        return [g.with_advantages(float(i == j == 0) for j in range(4)) for i, g in enumerate(groups)]


def scripted_cases(sharding):
    """Each makes options for `train_scripted`."""
    slow = sharding.startswith("deepspeed")  # "combined" stands for the single-turn methods
    methods = {name: row for name, row in OPTIONS.items() if not slow or name == "combined" or name not in FORMULAS}
    if sharding == "deepspeed_zero3":  # which refuses a critic
        methods["starpo"] = lambda: OPTIONS["starpo"]() | {"plugins": [VarianceFilter(0.7)]}
    adapted = {name: row for name, row in methods.items() if name != "dynamic"}  # which never touches the model
    cases = methods | {f"{name}_lora": lambda row=row: {"lora": True} | row() for name, row in adapted.items()}
    evaluated = {"eval_dataset": problems().take(2), "beta": 0.2, "pass_threshold": 0.7}
    return cases | {
        "nothing_to_train": lambda: {"plugins": [OneRow()]},
        # The first process's only row is the trace. The second step's rewards are equal, so neither has a row.
        "nothing_to_sample": lambda: (
            {"plugins": [ExternalTraces()], "rows": 2, "num_generations": 2, "gradient_accumulation_steps": 1}
        ),
        "first_process_filtered_out": lambda: (
            {"plugins": [VarianceFilter(0.5)], "rows": 8, "dataset": problems(flat=[True, True, False, False])}
        ),
        "three_groups": lambda: {"dataset": problems(prompt=["1", "2", "3", "4"], flat=[False] * 4).take(3)},
        "growing_buffer": lambda: {"plugins": [Replay("full", capacity=64)], "max_steps": 3 if slow else 6},
        "many_passes": lambda: (
            {"beta": 0.5, "num_iterations": 2, "max_tokens_per_pass": 25, "max_steps": 3, "max_grad_norm": 0.5}
            | {"sync_ref_model": True, "ref_model_sync_steps": 1, "gradient_checkpointing": True}
        ),
        "evaluated": lambda: evaluated | {"eval_strategy": "epoch", "lora": True, "evaluate_first": not slow},
    }


def really_sampled(model):
    runs = {name: train(model, **STRADDLING | options, max_steps=2) for name, options in SAMPLED.items()}
    for name, options in FIXED.items():
        options = STRADDLING | options | {"max_steps": 2}
        runs[name] = train(model, **OURS, **options)
        runs[f"stock_{name}"] = train(model, **STOCK, **options)
    return {name: (run.batches, run.weights, run.gradients, run.trainer.args) for name, run in runs.items()}


def run_recipes(flags):
    """Each run stops and resumes in the middle of a generation's two updates."""
    flags = [*flags, "--max_steps=3", "--num_iterations=2", "--save_strategy=steps", "--save_steps=1"]
    with patch.object(Accelerator, "end_training"):  # it would close the process group
        for name, extra in {"full": ["--eval_size", "2"], "lora": ["--eval_size", "0", "--use_peft"]}.items():
            main(["train", *flags, *extra, "--output_dir", name])
            resume = ["--resume_from_checkpoint", f"{name}/checkpoint-1", "--save_strategy", "no"]
            main(["train", *flags, *extra, *resume, "--output_dir", f"{name}_resumed"])


def refusals(model, sharding):
    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """

    def with_tools():
        tokenizer = make_tokenizer()
        tokenizer.chat_template = qwen3_chat_template
        chats = problems(prompt=[[{"role": "user", "content": "1"}]] * 4)
        build(model, tools=[double], processing_class=tokenizer, dataset=chats, **two)

    def train_after_evaluating():
        trainer = build(model, eval_dataset=problems().take(1), **two).trainer
        trainer.evaluate()
        trainer.train()

    two = {"gradient_accumulation_steps": 2}
    continuous = {"use_transformers_continuous_batching": True, "ds3_gather_for_generation": False}
    attempts = {"tools": with_tools, "use_transformers_continuous_batching": partial(build, model, **continuous, **two)}
    if sharding == "deepspeed_zero3":
        attempts["critic"] = partial(build, model, **OPTIONS["starpo"](), **two)
        attempts["eval_on_start"] = train_after_evaluating
    messages = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except InputError as error:
            messages[name] = str(error)
    return messages


def fail_on_one_process(model):
    def score(ids, flat):
        if torch.distributed.get_rank() == 1:
            Path("failed_at").write_text(str(time.time()))
            raise KeyError("no such answer")
        return 0.0

    train(model, score=score, **STRADDLING)


if __name__ == "__main__":
    cpu_sharding.allow()
    job, model, *recipe_flags = sys.argv[1:]
    if job == "failing":
        fail_on_one_process(model)
    seen = {"scripted": {name: train_scripted(model, 2, **row()) for name, row in scripted_cases(job).items()}}
    if job == "ddp":
        seen["sampled"] = really_sampled(model)
    else:
        run_recipes(recipe_flags)
    seen["refusals"] = refusals(model, job)
    torch.save(seen, f"process{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
