"""Environments for the tiny models' alphabet, and a run that keeps its episodes."""

import atexit
import os
import random
import shutil
import tempfile
from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
import trl
from harness import SETTINGS, Result
from tiny_encoder import save_encoder
from transformers import PrinterCallback

from trl_ext import EpisodeConfig, GRPOTrainer, InputError, Plugin
from trl_ext.methods.rapo.buffer import write_buffer
from trl_ext.tools import PythonTool
from trl_ext.tools.trajectory import Trajectory

SAMPLERS = {"decoder": {}, "generate": {"repetition_penalty": 1.0001}}
STEP_QUESTIONS = ["1+2", "30 4", "555", "6=7+8"]


@cache
def digit_steps():
    """The folder of a small step buffer, with a tiny encoder. Of several processes, only the first could save one."""
    if inherited := os.environ.get("TEST_STEP_BUFFER"):
        return inherited
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    trajectories = [Trajectory(q, (f"{q} 0", f"{q} 11=", f"{q} <answer>2</answer>"), 1.0) for q in STEP_QUESTIONS]
    write_buffer(trajectories, folder, save_encoder(f"{folder}/encoder"))
    return folder


class Digits:
    """Shows numbers that depend on the seed and the reply, and pays each turn by the reply and the noise."""

    def __init__(self, turns=3):
        self.turns = turns

    def reset(self, *, seed=None, options=None):
        self.noise, self.turn = random.Random(options["noise_seed"]), 0
        return f"{seed % 1000}+", {"prefill": "="}

    def step(self, reply):
        self.turn += 1
        is_over = self.turn == self.turns or sum(map(ord, reply)) % 4 == 1
        reward = round(sum(map(ord, reply)) % 5 / 4 + self.noise.random() / 10, 3)
        return (
            f"{self.turn} {reply[:2]}",
            reward,
            is_over,
            False,
            {"success": reward > 0.5, "invalid_action": not reply},
        )


def scripted(*observations, info=None, log=None, step_info=None):
    """An environment that shows these texts in turn, and notes the replies."""

    class Scripted:
        def reset(self, *, seed=None, options=None):
            self.replies = []
            if log is not None:
                log.append(self.replies)
            return observations[0], dict(info or {})

        def step(self, reply):
            self.replies.append(reply)
            is_over = len(self.replies) == len(observations)
            return "end" if is_over else observations[len(self.replies)], len(reply), is_over, False, step_info or {}

    return Scripted


@dataclass
class Spy(Plugin):
    generated: list = field(default_factory=list)
    trained: list = field(default_factory=list)

    def select(self, groups):
        self.trained.append(groups)
        return groups

    def record(self, groups):
        self.generated.append(groups)


def build(
    model, env=Digits, *, config_class=trl.GRPOConfig, trainer_class=GRPOTrainer, plugins=(), spy=True, **options
):
    """`options` holds config fields, episode settings and trainer arguments."""

    def take(holder):
        return {name: options.pop(name) for name in list(options) if name in holder.__dataclass_fields__}

    options = {"max_turn_length": 4} | options
    config = config_class("out", **SETTINGS | {"max_completion_length": 60} | take(config_class))
    if not isinstance(config, EpisodeConfig):
        options["episodes"] = EpisodeConfig(**take(EpisodeConfig))
    result = Result()
    result.spy = Spy()
    result.trainer = trainer_class(model, args=config, env=env, plugins=[*plugins, *[result.spy] * spy], **options)
    result.trainer.add_callback(result)
    result.trainer.remove_callback(PrinterCallback)
    return result


def play(model, env=Digits, resume=None, **options):
    result = build(model, env, **options)
    result.trainer.train(resume)
    return result


def rollouts_of(groups):
    return [rollout for group in groups for rollout in group.rollouts]


def action_outputs(model, rollout, **options):
    """The model's plain output on one episode, and where its sampled tokens are predicted."""
    ids = torch.tensor([[*rollout.prompt_ids, *rollout.completion_ids]])
    return model(ids, use_cache=False, **options), rollout.action_mask.nonzero()[:, 0] + len(rollout.prompt_ids) - 1


def action_logps(model, rollout, temperature=0.8):
    """Of the sampled tokens, with the entropies there."""
    output, at = action_outputs(model, rollout)
    logps = (output.logits[0, at] / temperature).log_softmax(-1)
    return logps[range(len(at)), rollout.completion_ids[rollout.action_mask]], -(logps.exp() * logps).sum(-1)


def skip_without_isolation():
    try:
        PythonTool().close()
    except InputError as error:
        pytest.skip(str(error))
