"""From a user's corpus to passages."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trl_ext.errors import InputError
from trl_ext.row_files import TYPED_SUFFIXES, existing_file, file_rows

logger = logging.getLogger("trl_ext")

type Corpus = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Passage:
    title: str
    text: str

    @property
    def contents(self) -> str:
        """What is indexed."""
        return f"{self.title}\n{self.text}"


def read_corpus(corpus: Corpus) -> list[Passage]:
    """The distinct passages of a file, a `Dataset`, or a list of strings or dicts, in order."""
    if isinstance(corpus, str | os.PathLike):
        source, rows = os.fspath(corpus), _placed_rows(corpus)
    elif isinstance(corpus, Mapping) or hasattr(corpus, "columns") or not isinstance(corpus, Iterable):
        # Iterating over a `DatasetDict` or a data frame would index the names of its splits or columns.
        raise InputError(f"`corpus` is a {type(corpus).__name__}. Pass a file, a list or one split of a dataset.")
    else:
        source, rows = "the corpus", ((f"row {index}", row) for index, row in enumerate(corpus))

    passages: dict[Passage, None] = {}
    blank = []
    for place, row in rows:
        try:
            found = [passage for passage in passages_in(row) if passage.text]
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"Cannot read {place} of {source}: {error}") from error
        passages.update(dict.fromkeys(found))
        if not found:
            blank.append(place)
    if not passages:
        raise InputError(f"There are no passages in {source}.")
    if blank:
        logger.warning(f"{len(blank)} rows of {source} have no text and are left out; the first is {blank[0]}.")
    return list(passages)


def passages_in(row: object) -> list[Passage]:
    """The passages of one row. Raises `KeyError`, `TypeError` or `ValueError` for an unknown layout."""
    if isinstance(row, str):
        return [Passage("", _text(row))]
    if not isinstance(row, Mapping):
        raise TypeError(f"it is {row!r:.60}, but must be a string or an object with `text`.")
    fields = {str(name).strip().lower(): value for name, value in row.items()}
    title = _text(fields.get("title"))
    match fields:
        case {"text": text} | {"paragraph_text": text} if text is not None:
            return [Passage(title, _text(text))]
        case {"contents": str(contents)}:  # Search-R1: the title, perhaps in quotes, is the first line
            first, _, rest = _text(contents).partition("\n")
            heading = re.sub(r'^"(.*)"$', r"\1", first.strip())
            if rest and title in ("", heading):
                return [Passage(heading, rest.strip())]
            return [Passage(title, _text(contents))]
        case {"paragraphs": [*paragraphs]}:  # MuSiQue
            return [passage for paragraph in paragraphs for passage in passages_in(paragraph)]
        case {"context": {"title": titles, "sentences": texts}}:  # HotpotQA on the Hub
            return [Passage(_text(name), _text(text)) for name, text in zip(titles, texts, strict=True)]
        case {"context": [*pairs]} if all(isinstance(pair, list | tuple) for pair in pairs):  # HotpotQA
            return [Passage(_text(name), _text(text)) for name, text in pairs]
        case {"text": None} | {"paragraph_text": None} | {"contents": None} | {"paragraphs": None} | {"context": None}:
            return []
    raise ValueError(f"it has the fields {list(row)!r:.200}. Put the passage in `text`, and any title in `title`.")


def _text(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value)).strip()
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"it has {value!r:.60} where text should be.")
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    return str(value).encode(errors="replace").decode().strip()  # JSON admits half a surrogate pair; tokenizers don't


def _placed_rows(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    for row in file_rows(existing_file(path, TYPED_SUFFIXES), ("text", "contents", "context", "paragraphs")):
        if row.fault and not isinstance(row.values, str):  # a string is a passage
            raise InputError(f"Cannot read {row.place} of {path}: {row.fault}.")
        if not row.skipped:
            yield row.place, row.values
