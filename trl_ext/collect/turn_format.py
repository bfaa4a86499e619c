"""Turns observations into tokens, in the frame of the model's chat template. Earlier turns are never rendered again."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from trl_ext.collect.episode import Messages
from trl_ext.errors import InputError
from trl_ext.rewards.reasoning import THINKING_TAGS

CUT_MARK = " [cut]"
_REPLY, _OBSERVATION = "\ue000reply\ue000", "\ue000observation\ue000"
_MOST_CHARACTERS_A_TOKEN = 32  # on average, even in runs of spaces; this spares tokenizing megabytes


class TurnFormat:
    def __init__(self, tokenizer: Any, render: Callable[[Messages], str], stop_ids: Collection[int]) -> None:
        """`render` applies the chat template, with the generation prompt."""
        self.tokenizer, self._render, self._stop_ids = tokenizer, render, stop_ids
        roles = ("user", "assistant", "user")
        sample = render([{"role": r, "content": c} for r, c in zip(roles, ("Hi", _REPLY, _OBSERVATION), strict=True)])
        self._between, self._after = _around(_OBSERVATION, _around(_REPLY, sample)[1])
        self._between_ids = self._encode(self._between)

        # Some tokenizers do not flag their role markers as special.
        added = tokenizer.added_tokens_decoder.values()
        controls = {t.content for t in added if t.special or (t.content in sample and t.content.strip())}
        controls |= {t.content for t in added if re.fullmatch(r"<[|\uff5c].*>", t.content)}
        special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        # Tags such as `<search>` and `</search>` belong to a reply, even where they are flagged as special.
        paired = {text for text in controls if text.startswith("</") and text.replace("/", "", 1) in controls}
        paired = {text for text in paired if text != tokenizer.eos_token and text not in sample}
        tags = {*THINKING_TAGS, *THINKING_TAGS.values(), *paired, *(text.replace("/", "", 1) for text in paired)}
        self._unspoken = {*tokenizer.all_special_ids, *special} - {i for i in special if special[i] in tags}
        controls = {text for text in {*controls, *tokenizer.all_special_tokens} if len(text) > 1} - tags
        self._inside_control = re.compile("|".join(f"(?<={re.escape(c[0])})(?={re.escape(c[1:])})" for c in controls))

    def opening(self, prompt: Any, system: str | None, observation: str, prefill: str) -> tuple[Messages, list[int]]:
        """The first messages and their tokens. `prompt` is the dataset row's, if it has one."""
        before, after = _around(_OBSERVATION, self._render(_joined(prompt, system, _OBSERVATION, bool(observation))))
        ids = self._framed(before, observation, _with_prefill(after, prefill), opens=True)
        return _joined(prompt, system, observation, bool(observation)), ids

    def reply_text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([token for token in ids if token not in self._unspoken])

    def plain(self, text: str, prefill: str = "") -> list[int]:
        return self._framed("", text, prefill, opens=False)

    def prefill_alone(self, prefill: str, is_inline: bool) -> list[int]:
        """For when other tokens come between `next_turn`, without a prefill, and the reply."""
        return self._encode(prefill if is_inline else _with_prefill(self._after, prefill)[len(self._after) :])

    def next_turn(self, last_sampled: int, observation: str, prefill: str, is_inline: bool) -> list[int]:
        """What follows a reply: the end of its turn unless that was sampled, the observation, and the next opening."""
        if is_inline:
            return self.plain(observation, prefill)
        ids = self._framed(self._between, observation, _with_prefill(self._after, prefill), opens=False)
        if last_sampled in self._stop_ids and last_sampled in self._between_ids:
            return ids[ids.index(last_sampled) + 1 :]
        return ids

    def shortened(self, text: str, max_tokens: int) -> str:
        if len(text.encode()) <= max_tokens:
            return text
        head = text[: max_tokens * _MOST_CHARACTERS_A_TOKEN]
        ids = self.tokenizer(head, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        if len(ids) <= max_tokens and head == text:
            return text
        return self.tokenizer.decode(ids[:max_tokens]) + CUT_MARK

    def _framed(self, before: str, text: str, after: str, opens: bool) -> list[int]:
        """Control tokens spelled out in `text` are cut in two, so that the tokenizer cannot recognise them."""
        first, *rest = self._inside_control.split(text)
        pieces = [before + first, *rest]
        pieces[-1] += after
        ids = self._encode(pieces[0], opens)
        return ids + [token for piece in pieces[1:] for token in self._encode(piece)]

    def _encode(self, text: str, opens: bool = False) -> list[int]:
        # SentencePiece puts a space before text that opens a sequence, but not after a special token.
        anchor = "" if opens else self.tokenizer.eos_token
        return self.tokenizer(anchor + text, add_special_tokens=False, verbose=False)["input_ids"][bool(anchor) :]


def _around(placeholder: str, text: str) -> Sequence[str]:
    if text.count(placeholder) != 1:
        raise InputError(
            "The model's chat template drops or repeats messages, so it cannot frame an episode. Set another with "
            "`tokenizer.chat_template`."
        )
    return text.split(placeholder)


def _with_prefill(opening: str, prefill: str) -> str:
    """Some templates open the model's reasoning themselves."""
    return opening if prefill.strip() and opening.rstrip().endswith(prefill.strip()) else opening + prefill


def _joined(prompt: Any, system: str | None, observation: str, is_set_apart: bool) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(m) for m in prompt or ()]
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    elif system:
        messages[0]["content"] += f"\n\n{system}"
    if not (messages and messages[-1]["role"] == "user"):
        messages.append({"role": "user", "content": ""})
    messages[-1]["content"] += "\n\n" * bool(is_set_apart and messages[-1]["content"]) + observation
    return messages
