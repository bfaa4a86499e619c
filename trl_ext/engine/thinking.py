"""Chat templates that open the model's reasoning themselves."""

from collections.abc import Sequence
from typing import Any


def opens_thinking(tokenizer: Any, prompt_ids: Sequence[int]) -> bool:
    return tokenizer.decode(prompt_ids[-16:]).rstrip().endswith("<think>")
