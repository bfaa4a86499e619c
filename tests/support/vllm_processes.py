"""Launched on two processes by the vLLM tests, with a model's folder, and a server's address if there is one."""

import sys

import torch
from harness import build, problems
from real_vllm import COLOCATED, exact_engines, gaps, note_requests, served_by
from small_envs import Digits, play, rollouts_of

from trl_ext import ExternalTraces, Replay

# One group of two rows, a row for each process. The first process's row is the trace.
IDLE_RANK = {"num_generations": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
FILTERS = {"top_k": 8, "top_p": 0.9}


class Uneven(Digits):
    """Four different histories. The first process's two end after one turn, and the second's take three."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)
        return str(options["noise_seed"] % 1000), {"stop": ["1", "22"]}

    def step(self, reply):
        text, reward, *_ = super().step(reply)
        return text, reward, self.turn == 1 + 2 * torch.distributed.get_rank(), False, {}


if __name__ == "__main__":
    model, *server = sys.argv[1:]
    with exact_engines():
        options = IDLE_RANK | FILTERS | (served_by(*server) if server else COLOCATED)
        run = build(model, dataset=problems().take(1), plugins=[ExternalTraces(), Replay()], **options)
        requests = None if server else note_requests(run.trainer)
        run.trainer.train()
        saved = {"batches": run.batches, "weights": run.weights, "gradients": run.gradients, "args": run.trainer.args}
        torch.save(saved | {"requests": requests, "gaps": gaps(run)}, f"process{run.trainer.args.process_index}.pt")
        options = IDLE_RANK | {"per_device_train_batch_size": 2} | (served_by(*server) if server else COLOCATED)
        episodes = play(model, Uneven, **options | {"max_steps": 1, "max_turn_length": 8})
        torch.save(rollouts_of(episodes.spy.generated[0]), f"episodes{run.trainer.args.process_index}.pt")
