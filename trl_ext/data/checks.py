"""Finds unusable rows before training starts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from datasets import Dataset
from torch import nn

from trl_ext.data.prompts import has_images
from trl_ext.errors import InputError, suggest
from trl_ext.signatures import signature
from trl_ext.streams import STREAMED_ROWS_READ, rows_of

EPISODE_COLUMNS = ("prompt", "episode_return", "episode_info")
MOST_PROMPT_CHARACTERS = 5_000_000  # checked before tokenizing, which takes many times the text's memory
_TEMPLATE_TOKENS_PER_MESSAGE = 32
_REWARD_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}

type Tokenize = Callable[[Any], Sequence[int]]


def column_of(dataset: Any, name: str) -> list[Any]:
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        return dataset.with_format("arrow", [name])[:][name].to_pylist()
    return [row[name] for row in islice(dataset, STREAMED_ROWS_READ)]


def questions_of(datasets: Any) -> Iterator[str]:
    """The last message of each prompt, in one dataset or a dictionary of them."""
    for dataset in datasets.values() if isinstance(datasets, dict) else filter(None, [datasets]):
        for prompt in filter(None, (row.get("prompt") for row in rows_of(dataset))):
            yield prompt_texts(prompt, "A row")[-1]


def first_row(dataset: Any, name: str) -> dict[str, Any]:
    for row in dataset:
        return row
    raise InputError(f"The {name} has no rows.")


def check_columns(row: Mapping[str, Any], name: str, reward_funcs: Mapping[str, Any]) -> None:
    """`row` has the columns that the trainer will see."""
    if "prompt" not in row:
        raise InputError(
            f"The {name} has no `prompt` column, only {', '.join(row)}. Rename the one that holds the prompts, or "
            "load the data with `trl_ext.data.load_problems`."
        )
    for function_name, function in reward_funcs.items():
        if isinstance(function, nn.Module):
            continue
        for column, parameter in signature(function, follow_wrapped=False).parameters.items():
            named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if named and parameter.default is parameter.empty and column not in {*row, *_REWARD_ARGUMENTS}:
                raise InputError(
                    f"The reward function `{function_name}` needs a column `{column}`, but the {name} gives it only "
                    f"{', '.join(row)}. Add or rename that column.{suggest(column, row)}"
                )


def check_prompts(dataset: Any, name: str, tokenize: Tokenize, context_length: int | None) -> None:
    template_tokens = None
    # A transform may build the prompt from any column.
    is_plain = isinstance(dataset, Dataset) and dataset.format["type"] != "custom"
    for index, row in enumerate(rows_of(dataset.select_columns("prompt") if is_plain else dataset)):
        where = f"Row {index} of the {name}"
        texts = prompt_texts(row["prompt"], where)
        if template_tokens is None:
            template_tokens = len(tokenize(row["prompt"]))
        # Tokenizing a large dataset takes minutes. A token has a byte at least, so most rows plainly fit.
        at_most = template_tokens + sum(len(text.encode()) + _TEMPLATE_TOKENS_PER_MESSAGE for text in texts)
        if context_length is not None and at_most >= context_length:
            check_prompt_length(tokenize(row["prompt"]), f"{where} ({texts[-1][:60]!r}...)", context_length)


def prompt_texts(prompt: Any, where: str) -> list[str]:
    """The text of each message. Refuses a prompt that is empty or not text."""
    if prompt is None or isinstance(prompt, str):
        texts = [prompt or ""]
    elif isinstance(prompt, list) and all(isinstance(message, dict) and "role" in message for message in prompt):
        texts = [_content_text(message.get("content"), where) for message in prompt if message["role"] != "system"]
        if any(text.strip() for text in texts) or len(texts) == 0:
            texts = [_content_text(message.get("content"), where) for message in prompt]
    else:
        raise InputError(f"{where} has a prompt that is neither a string nor a list of messages: {prompt!r:.80}")
    if not any(text.strip() for text in texts):
        raise InputError(f"{where} has an empty prompt. Fill it in or remove the row.")
    if sum(map(len, texts)) > MOST_PROMPT_CHARACTERS:
        raise InputError(f"{where} has a prompt past the limit of {MOST_PROMPT_CHARACTERS:,} characters. Shorten it.")
    return texts


def check_prompt_length(prompt_ids: Sequence[int], where: str, context_length: int | None) -> None:
    if not prompt_ids:
        raise InputError(f"{where} has an empty prompt. Fill it in or remove the row.")
    if context_length is not None and len(prompt_ids) >= context_length:
        raise InputError(
            f"{where} has a prompt of {len(prompt_ids)} tokens, which leaves no room for a reply in the model's "
            f"context of {context_length}. Shorten it or remove the row."
        )


def check_text_only(row: Mapping[str, Any], where: str) -> None:
    if has_images(row):
        refuse_images(where)
    if row.get("prompt") is not None:
        prompt_texts(row["prompt"], where)


def refuse_images(where: str) -> None:
    raise InputError(f"{where} has images, and trl-ext trains on text only. Use `trl.GRPOTrainer` for images.")


def _content_text(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return content or ""
    if any(part.get("type") == "image" for part in content):
        refuse_images(where)
    return "".join(part.get("text") or "" for part in content)
