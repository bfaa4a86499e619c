"""Turns logits into tokens, as `generate` would with the same settings."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

_IMPLEMENTED = {"do_sample", "temperature", "top_k", "top_p", "min_p", "max_new_tokens", "eos_token_id", "stop_strings"}
_WITHOUT_EFFECT = {
    "_from_model_config",
    "bos_token_id",
    "disable_compile",
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}
_DRAW_BLOCK = 256


def unimplemented_settings(config: Any) -> list[str]:
    """The settings of a resolved `GenerationConfig` that only `generate` can honour."""
    defaults = config._get_default_generation_params()
    changed = {name for name, value in config.to_dict().items() if value is not None and value != defaults.get(name)}
    return sorted(changed - _IMPLEMENTED - _WITHOUT_EFFECT)


@dataclass(frozen=True)
class LogitsProcessor:
    temperature: float = 1.0
    scoring_temperature: float = 1.0
    """The loss's temperature, at which log-probs are kept. `generation_kwargs` can make the two differ."""
    greedy: bool = False
    filters: tuple[Any, ...] = ()

    @classmethod
    def from_config(cls, config: Any, scoring_temperature: float) -> Self:
        filters = []
        if config.top_k:
            filters.append(TopKLogitsWarper(config.top_k))
        if config.top_p < 1:
            filters.append(TopPLogitsWarper(config.top_p))
        if config.min_p:
            filters.append(MinPLogitsWarper(config.min_p))
        return cls(config.temperature, scoring_temperature, not config.do_sample, tuple(filters))

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[rows, vocabulary]` → each row's token, and its log-prob and the entropy before any filter."""
        logits = logits.float()
        logps = (logits if self.scoring_temperature == 1 else logits / self.scoring_temperature).log_softmax(-1)
        probs = logps.exp()
        entropies = -(probs * logps).nansum(-1)
        if self.greedy:
            tokens = logits.argmax(-1)
        elif self.filters or self.temperature != self.scoring_temperature:
            scores = logits / self.temperature
            for apply in self.filters:
                scores = apply(None, scores)
            tokens = _draw(scores.softmax(-1))
        else:
            tokens = _draw(probs)
        return tokens, logps.gather(1, tokens[:, None])[:, 0], entropies


def _draw(probs: Tensor) -> Tensor:
    """Draw a block of the vocabulary, then a token in it: `multinomial` spends a random number on every entry."""
    if spare := -probs.size(1) % _DRAW_BLOCK:
        probs = F.pad(probs, (0, spare))
    blocks = probs.unflatten(1, (-1, _DRAW_BLOCK))
    block = blocks.sum(-1).multinomial(1)[:, 0]
    return block * _DRAW_BLOCK + blocks[torch.arange(len(block), device=block.device), block].multinomial(1)[:, 0]
