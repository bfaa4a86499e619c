"""Launched on two processes by the vLLM tests, with a model's folder. They shard the model, and share one engine."""

import sys

import cpu_sharding
import numpy as np
import torch
from harness import problems
from real_vllm import COLOCATED, exact_engines, gaps
from small_envs import Digits, build
from transformers import TrainerCallback

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2, "fsdp_version": 2, "cpu_ram_efficient_loading": False}}


class DrawsUnevenly(TrainerCallback):
    """As dropout does, over passes of different sizes."""

    def on_step_end(self, args, *_, **__):
        torch.rand(1 + args.process_index)
        np.random.rand(1 + args.process_index)


if __name__ == "__main__":
    cpu_sharding.allow()
    with exact_engines():
        options = COLOCATED | FSDP2 | {"vllm_tensor_parallel_size": 2, "gradient_accumulation_steps": 1, "max_steps": 2}
        run = build(sys.argv[1], Digits, eval_dataset=problems().take(1), callbacks=[DrawsUnevenly()], **options)
        run.on_pre_optimizer_step = lambda *_, **__: None  # it would copy shards
        run.trainer.train()
        run.trainer.evaluate()
        run.trainer._last_loaded_step = -1  # as after each generation in sleep mode, which a CPU lacks
        held_out = run.trainer.evaluate()["eval_sampling/gap"]
        torch.save([*gaps(run), held_out], f"gaps{run.trainer.args.process_index}.pt")
