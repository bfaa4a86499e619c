"""Finds a turn's reasoning among its tokens."""

from bisect import bisect_left
from typing import Any

from trl_ext.collect.episode import Turn


def reasoning_span(tokenizer: Any, turn: Turn) -> range:
    """The episode's tokens that lie wholly inside the turn's think tags; none if the tags do not close.

    The opening tag may be missing, since a prefill or the chat template can write it.
    """
    ids = turn.sample.token_ids
    thought, closed, _ = tokenizer.decode(ids).partition("</think>")
    before, opened, _ = thought.partition("<think>")
    first = len(before + opened) if opened else 0
    if not closed or not thought[first:].strip():
        return range(0)

    def tokens_to_reach(characters: int) -> int:
        return bisect_left(range(len(ids)), characters, key=lambda count: len(tokenizer.decode(ids[:count])))

    return range(turn.start + tokens_to_reach(first), turn.start + tokens_to_reach(len(thought) + 1) - 1)
