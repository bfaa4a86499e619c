"""Reads a dataset's rows before a run. A stream may never end, so only its start is read."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from datasets import Dataset, IterableDataset

STREAMED_ROWS_READ = 1000
_BATCH = 256


def rows_of(dataset: Any) -> Iterator[dict[str, Any]]:
    if isinstance(dataset, Dataset) and dataset.format["type"] is None:  # several times faster than row by row
        for batch in dataset.iter(_BATCH):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    else:
        yield from islice(dataset, STREAMED_ROWS_READ if isinstance(dataset, IterableDataset) else None)
