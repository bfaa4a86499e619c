"""Launched by `test_processes.py`: trains under DDP and saves what each process saw."""

import sys

import torch
import trl
from harness import checksum_reward, fixed_rollouts, problems, train

from trl_ext import ExternalTraces, Replay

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

if __name__ == "__main__":
    runs = {name: train(sys.argv[1], **STRADDLING | options, max_steps=2) for name, options in SAMPLED.items()}
    for name, options in FIXED.items():
        options = STRADDLING | options | {"rollout_func": fixed_rollouts(), "max_steps": 2}
        runs[name] = train(sys.argv[1], **options)
        runs[f"stock_{name}"] = train(sys.argv[1], trainer_class=trl.GRPOTrainer, **options)
    saved = {name: (run.batches, run.weights, run.gradients, run.trainer.args) for name, run in runs.items()}
    torch.save(saved, f"process{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
