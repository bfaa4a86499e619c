"""Runs `train()` and records what it sampled and what reached the optimizer."""

import atexit
import gc
import json
import math
import random
import socket
from dataclasses import dataclass, field
from functools import cache

import torch
import trl
from accelerate.utils import imports
from datasets import Dataset
from paths import VECTORS
from peft import LoraConfig
from tiny_models import EOS
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback, TrainerCallback

import trl_ext
import trl_ext.trainer
from trl_ext.models.scoring import Scorer, Scores

# With tiny models, half of a run would go to reading packages' metadata and to collecting garbage among the libraries.
imports._is_package_available = cache(imports._is_package_available)
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked

PROMPTS = ["1+1=", "20+300+4000=", "7", "55+6=61 5+5="]
TRACES = ["2 2", "4320", None, "10=10"]
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "max_completion_length": 10,
    "temperature": 0.8,
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "shuffle_dataset": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def problems(**columns):
    """The second problem's rewards are all equal."""
    return Dataset.from_dict({"prompt": PROMPTS, "flat": [False, True, False, False], "trace": TRACES, **columns})


def checksum_reward(ids, flat):
    return 0.5 if flat else math.sin(sum((index + 2) * token for index, token in enumerate(ids))) ** 2


@dataclass
class Row:
    prompt: list
    completion: list
    reward: float
    columns: dict


@dataclass
class Result(TrainerCallback):
    trainer: object = None
    batches: list = field(default_factory=list)
    """The rows that the reward function saw, a list for each generation."""
    weights: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    forwards: list = field(default_factory=list)
    """The `input_ids` of every pass with gradients."""

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.weights.append({name: p.detach().clone() for name, p in model.named_parameters()})
        self.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})

    @property
    def logs(self):
        return [log for log in self.trainer.state.log_history if "loss" in log]


def build(model, *, trainer_class=None, config_class=None, dataset=None, score=checksum_reward, **options):
    """`options` holds both config fields and trainer arguments."""
    config_class = config_class or trl.GRPOConfig
    settings = {name: options.pop(name) for name in list(options) if name in config_class.__dataclass_fields__}
    result = Result()

    def reward(prompts, completion_ids, flat, **kwargs):
        rewards = [score(ids, is_flat) for ids, is_flat in zip(completion_ids, flat, strict=True)]
        columns = {name: values for name, values in kwargs.items() if isinstance(values, list)}
        result.batches.append(
            [
                Row(encode(result.trainer, prompt), list(ids), value, {k: v[index] for k, v in columns.items()})
                for index, (prompt, ids, value) in enumerate(zip(prompts, completion_ids, rewards, strict=True))
            ]
        )
        return rewards

    def note_forward(_module, inputs):
        if torch.is_grad_enabled():
            result.forwards.append(inputs[0])

    config = config_class("out", **SETTINGS | settings)
    dataset = problems() if dataset is None else dataset
    rewards = options.pop("reward_funcs", reward)
    result.trainer = (trainer_class or trl_ext.GRPOTrainer)(model, rewards, config, dataset, **options)
    result.trainer.add_callback(result)
    result.trainer.remove_callback(PrinterCallback)
    result.trainer.model.get_input_embeddings().register_forward_pre_hook(note_forward)
    return result


def train(model, resume=None, **options):
    result = build(model, **options)
    result.trainer.train(resume_from_checkpoint=resume)
    return result


def encode(trainer, prompt):
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def fixed_row(step, row):
    """Tokens and a mask that depend only on the step and the row's place in the whole batch."""
    rng = random.Random(step * 1000 + row)
    ids = [rng.randrange(4, 17) for _ in range(rng.randrange(10))]
    return [*ids, EOS if rng.random() < 0.7 else 5], [int(rng.random() < 0.7) for _ in ids] + [1]


def fixed_rollouts(observations=False):
    """A `rollout_func` that gives `fixed_row`s."""

    def rollout(prompts, trainer):
        first = trainer.accelerator.process_index * len(prompts)
        rows = [fixed_row(trainer.state.global_step, first + row) for row in range(len(prompts))]
        completions, masks = map(list, zip(*rows, strict=True))
        output = {"prompt_ids": [encode(trainer, p) for p in prompts], "completion_ids": completions, "logprobs": None}
        return output | ({"env_mask": masks} if observations else {})

    return rollout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def vectors(name):
    return json.loads((VECTORS / f"{name}.json").read_text(encoding="utf-8"))


def replace_forward_pass(monkeypatch, logps_of):
    """The papers' vectors give log-probs, not a model, so `logps_of(rollout)` stands in for the forward pass."""

    def score(self, model, rollouts, aux_loss=False):
        rows = [logps_of(r)[: len(r.completion_ids)] if r.num_actions else torch.zeros(1) for r in rollouts]
        logps = pad_sequence(rows, batch_first=True) + 0 * sum(p.sum() for p in model.parameters())
        return Scores(logps, torch.zeros_like(logps), None)

    monkeypatch.setattr(Scorer, "score", score)


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    norm = torch.cat([value.flatten() for value in expected.values()]).norm()
    assert norm > 1e-6, "a zero gradient proves nothing"
    return float(torch.cat([(actual[name] - value).flatten() for name, value in expected.items()]).norm() / norm)


LOSS_TYPES = ["grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo", "luspo", "vespo"]


def lora_config(architecture):
    return LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=architecture == "gpt2")
