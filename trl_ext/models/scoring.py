"""One forward pass: rollouts in, the log-probs and entropies of their trained tokens out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from trl.trainer import utils as trl_utils

from trl_ext.models.attention import custom_attention
from trl_ext.models.cpu_bfloat16 import widened_products
from trl_ext.models.filtered_logps import logps_and_kept_mass
from trl_ext.models.packing import Pack
from trl_ext.models.transfer import to_device
from trl_ext.rollout import Rollout

_NO_LABEL = -100
# TRL's LM head takes 32,768 vocabulary entries at a time. That suits a GPU; a CPU is faster when they fit its cache.
_CPU_HEAD_TILE = 512

FILLER = Rollout((0,), torch.tensor([0]), torch.tensor([False]), reward=0.0)
"""Trains nothing. A process with no rows forwards it to keep in step with the others."""


@dataclass(frozen=True)
class Scores:
    """`[rollouts, longest completion]`, with 0 on every token that is not trained."""

    logps: Tensor
    entropies: Tensor | None
    aux_loss: Tensor | None


@dataclass(frozen=True)
class Scorer:
    """Runs models that have TRL's chunked LM head, on packed or on right-padded rows."""

    accelerator: Accelerator
    packed: bool

    @contextmanager
    def kernels(self, model: nn.Module) -> Iterator[None]:
        """The context that `score`, and the backward pass after it, must run in."""
        causal_lm = self.causal_lm(model)
        attention = custom_attention(causal_lm) if self.packed else nullcontext()
        head_tile = trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE
        if self.accelerator.device.type == "cpu":
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = _CPU_HEAD_TILE
        try:
            with attention, widened_products(self.accelerator, causal_lm):
                yield
        finally:
            trl_utils._CHUNKED_LOGPROB_CHUNK_SIZE = head_tile

    def score(self, model: nn.Module, rollouts: Sequence[Rollout], aux_loss: bool = False) -> Scores:
        device = self.accelerator.device
        labels = _labels(rollouts)
        options: dict[str, Any] = {"output_router_logits": True} if aux_loss else {}
        if not len(labels):
            # The head still runs, so that every parameter gets a zero gradient and not none.
            labels = torch.tensor([_NO_LABEL])
        elif supports := [r.support_ids[r.action_mask] for r in rollouts if r.support_ids is not None]:
            width = max(ids.size(1) for ids in supports)
            padded = [F.pad(ids, (0, width - ids.size(1)), value=-1) for ids in supports]
            options["support_ids"] = to_device(torch.cat(padded)[None], device).long()
        labels = to_device(labels[None], device)
        result = self.forward(model, rollouts, shift_labels=labels, fused_lm_head=True, **options)
        entropies = None if result.entropy is None else self.as_rows(result.entropy[0], rollouts)
        return Scores(self.as_rows(result.log_probs[0], rollouts), entropies, result.aux_loss)

    def score_filtered(
        self, model: nn.Module, rollouts: Sequence[Rollout], temperature: float, filters: Sequence[Any]
    ) -> Tensor:
        """`[rollouts, longest completion, 2]`, as in `logps_and_kept_mass`. It holds the whole pass's logits."""
        labels = _labels(rollouts)
        logits = self.forward(model, rollouts, use_cache=False).logits[0, : len(labels)]
        labels = to_device(labels, logits.device)
        return self.as_rows(logps_and_kept_mass(logits, labels, temperature, filters), rollouts)

    def forward(self, model: nn.Module, rollouts: Sequence[Rollout], **options: Any) -> Any:
        """The model's output at the positions that predict a trained token, or at one position if there is none."""
        inputs, outputs = (_packed_inputs if self.packed else _padded_inputs)(rollouts, self.accelerator.device)
        positions = torch.cat(
            [at[: r.trained_length][r.action_mask[: r.trained_length]] for at, r in zip(outputs, rollouts, strict=True)]
        )
        positions = positions if len(positions) else torch.tensor([0])
        backbone = self.causal_lm(model).base_model
        with _keep_positions(backbone, positions, inputs["input_ids"].size(1)), self.accelerator.autocast():
            return model(**inputs, **options)

    def as_rows(self, values: Tensor, rollouts: Sequence[Rollout]) -> Tensor:
        """`[trained tokens, ...]` to `[rollouts, longest completion, ...]`."""
        device = self.accelerator.device
        trained = pad_sequence([r.action_mask for r in rollouts], batch_first=True)
        # By index, since the backward pass of `masked_scatter` waits for the device to count the mask.
        places = to_device(trained.flatten().nonzero()[:, 0], device)
        rows = torch.zeros(trained.numel(), *values.shape[1:], device=device)
        return rows.index_copy_(0, places, values[: len(places)].to(rows)).unflatten(0, trained.shape)

    def causal_lm(self, model: nn.Module) -> Any:
        unwrapped = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        return unwrapped.get_base_model() if isinstance(unwrapped, PeftModel) else unwrapped


def _labels(rollouts: Sequence[Rollout]) -> Tensor:
    return torch.cat([r.completion_ids[r.action_mask] for r in rollouts]).long()


def _packed_inputs(rollouts: Sequence[Rollout], device: torch.device) -> tuple[dict[str, Any], list[Tensor]]:
    # The last trained token is only a label, never an input.
    pack = Pack([(r.prompt_ids, r.completion_ids.numpy()[: r.trained_length][:-1]) for r in rollouts], device)
    return pack.model_inputs(), list(map(torch.from_numpy, pack.outputs))


def _padded_inputs(rollouts: Sequence[Rollout], device: torch.device) -> tuple[dict[str, Any], list[Tensor]]:
    # Padding on the right leaves positions, windows and recurrent states as they are in the lone row.
    rows = [torch.cat([torch.tensor(r.prompt_ids), r.completion_ids[: r.trained_length]]) for r in rollouts]
    input_ids = pad_sequence(rows, batch_first=True)
    attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    flat = torch.arange(input_ids.numel()).view_as(input_ids)
    outputs = [positions[len(r.prompt_ids) - 1 :] for positions, r in zip(flat, rollouts, strict=True)]
    return {"input_ids": to_device(input_ids, device), "attention_mask": to_device(attention_mask, device)}, outputs


@contextmanager
def _keep_positions(backbone: nn.Module, positions: Tensor, width: int) -> Iterator[None]:
    """Show the LM head only these positions. A hook keeps the call inside the DDP, FSDP or DeepSpeed wrapper."""

    @torch.compiler.disable
    def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
        hidden = output.last_hidden_state[:, -width:]  # prompt tuning puts virtual tokens first
        output.last_hidden_state = hidden.flatten(0, 1).index_select(0, to_device(positions, hidden.device))[None]

    with backbone.register_forward_hook(keep):
        yield
