"""Turns prompts into tokens, and says which tokens end a reply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from transformers import ProcessorMixin
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.data_utils import prepare_multimodal_messages

from trl_ext.collect.episode import Messages
from trl_ext.errors import InputError
from trl_ext.samplers.protocol import Stops


@dataclass(frozen=True)
class ChatTemplate:
    processor: Any
    """A tokenizer, or a vision model's processor."""
    declared_stop_ids: Sequence[int] = ()
    """Those of the model's generation config."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For `apply_chat_template`."""

    @property
    def tokenizer(self) -> Any:
        return self.processor.tokenizer if isinstance(self.processor, ProcessorMixin) else self.processor

    def render(self, messages: Messages) -> str:
        return self._apply(messages, add_generation_prompt=True, tokenize=False)

    def encode(self, prompt: str | Messages) -> list[int]:
        if not isinstance(prompt, str):
            return self._apply(prompt, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors=None)
        is_rendered = self.tokenizer.bos_token and prompt.startswith(self.tokenizer.bos_token)
        return self.tokenizer(prompt, add_special_tokens=not is_rendered, verbose=False)["input_ids"]

    def stop_ids(self, is_chat: bool) -> tuple[int, ...]:
        """The one that a supplied reply should end with comes first."""
        ids = [self.tokenizer.eos_token_id, *self.declared_stop_ids]
        if is_chat:
            finished = self._apply(
                [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<reply>"}], tokenize=False
            )
            ids.insert(0, get_chat_template_end_of_turn_token_id(self.processor, self.options.get("chat_template")))
            # A template may write several, as Phi-3.5's does. A sample ends at the first.
            closing = self.tokenizer(finished.partition("<reply>")[2], add_special_tokens=False)["input_ids"]
            ids[:0] = [token for token in closing if token in ids][:1]
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    def stops(self, token_ids: Collection[int], strings: Sequence[str] = ()) -> Stops:
        return Stops(frozenset(token_ids), tuple(strings), self._spell)

    def _spell(self, ids: Sequence[int], texts: Sequence[str]) -> bool:
        """Asked for every token of every reply, so it decodes only where a text's last character may be there."""
        apart = "".join(map(self._text_of_token, ids))
        # Spaces, and the bytes of a wider character, read differently in a token by itself.
        if all(text[-1] not in apart and text[-1] != " " and text[-1].isascii() for text in texts):
            return False
        together = self.tokenizer.decode(ids)
        return any(text in together for text in texts)

    @cached_property
    def _text_of_token(self) -> Any:
        return cache(lambda token: self.tokenizer.decode([token]))

    def _apply(self, messages: Messages, **options: Any) -> Any:
        if not (self.processor.chat_template or self.options.get("chat_template")):
            raise no_chat_template()
        if self.processor is not self.tokenizer:  # a processor takes a message's text only as a list of parts
            messages = prepare_multimodal_messages(messages)
        output = self.processor.apply_chat_template([messages], **{**self.options, **options})
        return (output["input_ids"] if options["tokenize"] else output)[0]


def no_chat_template() -> InputError:
    return InputError(
        "Chat messages and environments need a chat template, but the model's tokenizer has no chat template. Use an "
        "instruction-tuned model, set `tokenizer.chat_template` (in a recipe or an evaluation, `chat_template_path`), "
        "or give the prompts as strings."
    )
