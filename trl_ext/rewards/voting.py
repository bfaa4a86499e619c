"""Sorts one problem's samples into classes of equivalent answers, for a majority vote."""

from collections.abc import Callable, Sequence
from typing import Any

from trl_ext.rewards.choice import choice_reward, picked_letters
from trl_ext.rewards.extraction import stated_answers
from trl_ext.rewards.golds import unbound
from trl_ext.rewards.latex import trimmed, unwrapped
from trl_ext.rewards.maths.labels import math_labels
from trl_ext.rewards.maths.reward import math_reward, time_limit
from trl_ext.rewards.questions import exact_match_reward, f1_reward, short_answer
from trl_ext.rewards.rows import replies
from trl_ext.rewards.think_format import think_format_reward


def vote_labels(reward: Callable[..., Any], completions: Sequence[Any], **columns: Any) -> list[str | None] | None:
    """A label for each completion: the same for equivalent final answers, and `None` for no answer or several.

    `None` in place of the list says that there is nothing to vote on: `reward` grades only the format, or it is not
    ours and no completion marks an answer.

    `columns` are those that `reward` would get. The gold is never read.
    """
    function, settings = unbound(reward)
    columns = settings | columns
    texts = replies(completions, columns.get("still_thinking"))
    if function is math_reward:
        return math_labels(texts, time_limit(columns.get("seconds_per_answer")))
    if function is choice_reward:
        return picked_letters(texts, columns.get("options"), columns.get("prompts"))
    if function in (exact_match_reward, f1_reward):
        return list(map(short_answer, texts))
    labels = list(map(_stated_answer, texts))
    return labels if any(labels) and function is not think_format_reward else None


def _stated_answer(reply: str) -> str | None:
    """Case and punctuation are kept, since they may matter to a reward that we do not know."""
    answers = {trimmed(unwrapped(answer)) for answer in stated_answers(reply)} - {""}
    return answers.pop() if len(answers) == 1 else None
