"""Turns sampled tokens into what reward functions read, with the reasoning told apart from the answer."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trl.chat_template_utils import add_response_schema, parse_response

from trl_ext.collect.episode import Messages
from trl_ext.rewards.reasoning import THINKING_TAGS, opens_thinking

_REASONING_FIELDS = ("reasoning_content", "thinking")


class ReplyParser:
    """Gives what TRL gives, except where that would drop the reasoning's marks and so run it into the answer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._parses_itself = getattr(tokenizer, "response_template", None) is not None
        parser = copy.copy(tokenizer)
        if not self._parses_itself:
            with suppress(ValueError):  # TRL knows only some chat templates
                add_response_schema(parser)
        fields = (getattr(parser, "response_template", None) or {}).get("fields", {})
        openings = [fields[name].get("open", "<think>").strip() for name in _REASONING_FIELDS if name in fields]
        self._channel_parser = parser if set(openings) - THINKING_TAGS.keys() else None
        """For templates such as gpt-oss's, which mark the reasoning in another way than by a pair of tags."""
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        tags = {i for i, text in special.items() if text in (*THINKING_TAGS, *THINKING_TAGS.values())}
        self._unspoken = {*special, *tokenizer.all_special_ids} - tags if tags else None

    def replies(self, prompts: Sequence[Sequence[int]], samples: Sequence[list[int]], is_chat: bool) -> list[Any]:
        """For each sample, a list of one message or, if the prompts are plain text, a string."""
        pairs = zip(prompts, samples, strict=True)
        if is_chat and self._channel_parser is not None:
            return [[self._message(prompt, ids)] for prompt, ids in pairs]
        if is_chat and self._parses_itself:
            return [[parse_response(self._tokenizer, ids, prefix=prompt)] for prompt, ids in pairs]
        if self._unspoken is None:
            texts = self._tokenizer.batch_decode(samples, skip_special_tokens=True) if samples else []
        else:
            texts = [self._tokenizer.decode([token for token in ids if token not in self._unspoken]) for ids in samples]
        if is_chat:
            return [[{"role": "assistant", "content": text}] for text in texts]
        return [self.channels_as_tags(*pair) or text for pair, text in zip(pairs, texts, strict=True)]

    def channels_as_tags(self, prompt: Sequence[int], ids: list[int]) -> str | None:
        """A reply whose reasoning has a channel of its own, as plain text with think tags."""
        return None if self._channel_parser is None else text_of([self._message(prompt, ids)], if_reasoned=True)

    def still_thinking(self, prompt: Sequence[int], ids: Sequence[int]) -> bool | None:
        """`None` unless the prompt opens the reasoning, which reward functions cannot see."""
        closing = opens_thinking(self._tokenizer, prompt)
        return None if closing is None else closing not in self._tokenizer.decode(ids)

    def _message(self, prompt: Sequence[int], ids: list[int]) -> dict[str, Any]:
        assert self._channel_parser is not None
        try:
            return {"content": ""} | self._channel_parser.parse_response(ids, prefix=list(prompt))
        except ValueError:  # a malformed tool call. Where the answer begins is then unknown.
            return {"role": "assistant", "content": "", "reasoning_content": self._tokenizer.decode(ids)}


def text_of(reply: str | Messages, if_reasoned: bool = False) -> Any:
    """A single reply as text, with any parsed reasoning back in think tags."""
    if isinstance(reply, str):
        return reply
    (message,) = reply
    reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), None)
    if reasoning is None:
        return None if if_reasoned else message["content"]
    return f"<think>{reasoning}</think>{message['content']}"
