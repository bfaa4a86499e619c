"""Runs whose samples do not depend on the number of processes, and what they do to the weights."""

import random
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from harness import build, fixed_row, problems
from peft import LoraConfig
from tiny_models import EOS
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainerCallback

import trl_ext
from trl_ext.samplers.decoder import DecoderSampler
from trl_ext.samplers.logits_processor import LogitsProcessor
from trl_ext.samplers.protocol import BlockingSampler, Request, Sample, Stops

LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}  # or half the gradients start at zero


class ScriptedSampler(BlockingSampler):
    """Answers with `script(row, request)`, cut where the reply ends. `real` is asked too, for its collectives."""

    def __init__(self, script, real=None):
        super().__init__()
        self.script, self.real = script, real

    def answer(self, requests):
        if not requests if self.real is None else self.real.answer(requests) is None:
            return None
        replies = {row: self.script(row, request) for row, request in requests.items()}
        return {row: Sample(ids[: requests[row].reply_length(ids)]) for row, ids in replies.items()}


class _KnowsItsRows(trl_ext.GRPOTrainer):
    def _collect(self, rows, *args):
        self.first_row = self.accelerator.process_index * len(rows)
        return super()._collect(rows, *args)


def scripted_trainer(script):
    """A trainer class whose samples are `script(trainer, row, request)`. Rows count over all processes."""

    class Scripted(_KnowsItsRows):
        def _sampler(self):
            return ScriptedSampler(lambda row, request: script(self, self.first_row + row, request))

    return Scripted


FixedTrainer = scripted_trainer(lambda trainer, row, request: fixed_row(trainer.state.global_step, row)[0])
"""Our own collector samples what `fixed_rollouts` gives stock TRL."""


class ScriptedTrainer(_KnowsItsRows):
    """Samples for real, and then puts scripted completions in the samples' place."""

    sampled_rows = ()
    """For each batch, how many rows its first turn asked for."""

    def _sampler(self):
        opened, self.sampled_rows = set(), (*self.sampled_rows, 0)

        def script(row, request):
            place = None if row in opened else self.first_row + row  # a later turn's context holds the earlier ones
            opened.add(row)
            self.sampled_rows = (*self.sampled_rows[:-1], len(opened))
            rng = random.Random(str((self.state.global_step, place, list(request.context))))
            return [*(rng.randrange(4, 17) for _ in range(rng.randrange(9))), EOS]

        with patch("trl_ext.trainer.sampling.generate_reason", return_value="a test asks for it"):
            return ScriptedSampler(script, super()._sampler())


def whole_weights(model):
    """Every process must call it."""

    def whole(weight):
        if isinstance(weight, DTensor):
            return weight.full_tensor().detach().clone()
        if hasattr(weight, "ds_id"):
            from deepspeed.utils import safe_get_full_fp32_param

            return safe_get_full_fp32_param(weight).detach().clone()
        return weight.detach().clone()

    return {name: whole(weight) for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass
class Steps(TrainerCallback):
    """Under plain SGD a step is the gradient, scaled. DeepSpeed shows a callback nothing else."""

    weights: list = field(default_factory=list)

    def on_step_end(self, *args, model, **kwargs):
        self.weights.append(whole_weights(model))

    on_train_begin = on_step_end

    def changes(self):
        pairs = zip(self.weights, self.weights[1:], strict=False)
        return [{name: after[name] - before[name] for name in after} for before, after in pairs]


class Traffic(TrainerCallback):
    def __init__(self, plugins):
        self.plugins, self.sent, self.held = plugins, [], []

    def on_step_begin(self, *args, **kwargs):
        self.sent.append(0)

    def on_step_end(self, *args, **kwargs):
        self.held.append(sum(value.nbytes for plugin in self.plugins for value in plugin.state_dict().values()))

    def counting(self, serialize):
        """torch turns every object that it gathers or broadcasts into a tensor of bytes with `serialize`."""

        def counted(*args, **kwargs):
            data, size = serialize(*args, **kwargs)
            if self.sent:
                self.sent[-1] += len(data)
            return data, size

        return counted


@dataclass
class Outcome:
    """What one process saw."""

    changes: list
    logs: list
    sampled_rows: tuple
    pass_tokens: list
    sharding: str
    sent_bytes: list
    """Of Python objects, in each step."""
    state_bytes: list
    """Of the plugins' state, after each step."""


def sharding_of(trainer):
    if trainer.is_deepspeed_enabled:
        return f"deepspeed_zero{trainer.model_wrapped.zero_optimization_stage()}"
    if all(isinstance(weight, DTensor) for weight in trainer.model.state_dict().values()):
        return "fsdp2"
    return "ddp" if isinstance(trainer.model_wrapped, DistributedDataParallel) else "none"


def train_scripted(model, processes, lora=False, rows=6, evaluate_first=False, **options):
    """`rows` to a micro-step, over all processes. By default each of two has six rows, and one group straddles them."""
    defaults = {"gradient_accumulation_steps": 2, "dataset": problems().take(3), "max_steps": 2}
    defaults |= {"per_device_train_batch_size": rows // processes, "per_device_eval_batch_size": 4 // processes}
    if lora:
        defaults["peft_config"] = LoraConfig(task_type="CAUSAL_LM", **LORA)
    torch.manual_seed(0)
    result = build(model, trainer_class=ScriptedTrainer, **defaults | options)
    trainer, steps, traffic = result.trainer, Steps(), Traffic(result.trainer.plugins)
    trainer.add_callback(steps)
    trainer.add_callback(traffic)
    if evaluate_first:
        trainer.evaluate()
    with patch.object(c10d, "_object_to_tensor", traffic.counting(c10d._object_to_tensor)):
        trainer.train()
    return Outcome(
        steps.changes(),
        trainer.state.log_history,
        trainer.sampled_rows,
        [ids.numel() for ids in result.forwards],
        sharding_of(trainer),
        traffic.sent,
        traffic.held,
    )


def decode(model, prompts, limit, stop_ids=(), **processing):
    """Our decoder's sample for each prompt."""
    requests = {row: Request(prompt, limit, Stops(frozenset(stop_ids))) for row, prompt in enumerate(prompts)}
    return list(DecoderSampler(model, LogitsProcessor(**processing)).answer(requests).values())
