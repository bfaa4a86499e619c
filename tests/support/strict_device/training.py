"""Trains on the strict device. These functions run in a process that has installed it, and return plain values."""

import os
import tempfile
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass, field
from unittest import mock

import harness
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from methods import OPTIONS

from strict_device import device
from strict_device.colocated_engine import vllm_installed
from trl_ext.samplers import decoder


@dataclass
class Report:
    passes: list = field(default_factory=list)
    """The host syncs of each pass, from the start of `compute_loss` to the end of the backward pass."""
    events: list = field(default_factory=list)
    """The engine's calls and the passes, in order."""
    gradient: dict = field(default_factory=dict)
    """Of the last step."""
    logs: list = field(default_factory=list)
    sampler: str | None = None
    has_shared_prefixes: bool = False


def train(model, method, settings, *, on_device=True, resumes=False):
    """`method` is a key of `OPTIONS`, or `None` for stock TRL. With `resumes`, the report is of the resumed run."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), _on_device() if on_device else nullcontext():
        if resumes:
            _train(model, method, settings | {"save_strategy": "steps", "save_steps": 1}, on_device)
        return _train(model, method, settings, on_device, "out/checkpoint-1" if resumes else None)


def _train(model, method, settings, on_device, checkpoint=None):
    options = (OPTIONS[method]() if method else {"trainer_class": trl.GRPOTrainer}) | settings
    if "env" in options:
        options["dataset"] = harness.problems().remove_columns("prompt")
    report = Report()
    with (
        vllm_installed(report.events) if options.get("use_vllm") else nullcontext(),
        mock.patch.object(decoder, "SharedPrefixCache", wraps=decoder.SharedPrefixCache) as shared_cache,
    ):
        result = harness.build(model, **options)
        _note_passes(result.trainer, report)
        result.trainer.train(resume_from_checkpoint=checkpoint)
        report.sampler = type(result.trainer._sampler()).__name__ if method else None
    assert {device.is_on_device(value) for value in result.gradients[-1].values()} == {on_device}
    report.gradient = {name: value.cpu().float().numpy() for name, value in result.gradients[-1].items()}
    report.logs, report.has_shared_prefixes = result.trainer.state.log_history, shared_cache.called
    return report


def _note_passes(trainer, report):
    compute_loss, backward = trainer.compute_loss, trainer.accelerator.backward

    def begin(*args, **kwargs):
        device.syncs.clear()
        return compute_loss(*args, **kwargs)

    def end(*args, **kwargs):
        backward(*args, **kwargs)
        report.passes.append(list(device.syncs))
        report.events.append("pass")

    trainer.compute_loss, trainer.accelerator.backward = begin, end


@contextmanager
def _on_device():
    """Makes the libraries treat the device as they do CUDA."""
    place, load = torch.device(device.NAME, 0), trl.trainer.grpo_trainer.create_model_from_path

    def load_onto_device(name, **options):
        model = load(name, **options | {"device_map": None}).to(place)
        model.tie_weights()
        return model

    def set_up_device(args):
        _ = args._setup_devices
        return place

    AcceleratorState._reset_state(reset_partial_state=True)
    with (
        mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(place)),
        mock.patch.object(transformers.TrainingArguments, "device", property(set_up_device)),
        mock.patch("trl.trainer.grpo_trainer.create_model_from_path", load_onto_device),
        # The LM head's CUDA branch, which scores valid positions only, with torch in place of its Triton tiles.
        mock.patch("trl.trainer.utils._use_triton", lambda each: each == place),
        mock.patch("trl_ext.models.transfer._PINNING_DEVICES", {device.NAME}),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
