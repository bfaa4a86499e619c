"""Rewards one stretch of reasoning, followed by a reply."""

import re
from collections.abc import Sequence
from typing import Any

from trl_ext.errors import require_flag
from trl_ext.rewards.reasoning import OPENINGS, closes, split_at_marks
from trl_ext.rewards.rows import Column, column, last_message, text_of


def think_format_reward(
    completions: Sequence[Any],
    still_thinking: Column = None,
    prompts: Column = None,
    template_opens_think: bool = False,
    **_: Any,
) -> list[float]:
    """1.0 for `<think>reasoning</think>reply`, or the same in a model's own marks, and otherwise 0.0.

    Each part needs a letter or a digit, and no further mark. The opening mark may be the prompt's, which our trainer
    shows by passing `still_thinking`.
    """
    require_flag("template_opens_think", template_opens_think)
    count = len(completions)
    unfinished = column("still_thinking", still_thinking or None, count)
    scores = []
    for completion, is_unfinished, prompt in zip(
        completions, unfinished, column("prompts", prompts, count), strict=True
    ):
        is_open = isinstance(prompt, str) and prompt.rstrip().endswith(OPENINGS)
        is_open = is_open or template_opens_think or is_unfinished is not None
        scores.append(float(not is_unfinished and _is_well_formed(completion, is_open)))
    return scores


def _is_well_formed(completion: Any, is_open: bool) -> bool:
    message = last_message(completion)
    text = text_of(message)
    if parsed := message.get("reasoning_content") or message.get("thinking"):  # TRL has taken the marks out
        text = f"<think>{parsed}</think>{text}"
    match split_at_marks(text):
        case [before, opening, reasoning, closing, reply]:
            is_marked = not before.strip() and closes(opening, closing)
        case [reasoning, closing, reply]:
            is_marked = is_open and closing not in OPENINGS
        case _:
            return False
    return is_marked and all(re.search(r"[^\W_]", part) for part in (reasoning, reply))
