"""Whether a run visits any problem often enough to replay it."""

import math
from collections import Counter
from collections.abc import Mapping
from hashlib import blake2b
from itertools import islice
from typing import Any

from trl_ext.methods.repo.buffer import KEY_BYTES

_STREAMED_ROWS_READ = 1000


def row_key(row: Mapping[str, Any], prompt_ids: tuple[int, ...] = ()) -> bytes:
    """Covers every column: the same prompt with another answer is another problem."""
    return blake2b(repr((prompt_ids, sorted(row.items()))).encode(), digest_size=KEY_BYTES).digest()


def why_replay_is_out_of_reach(args: Any, dataset: Any, min_size: int) -> str | None:
    visits_needed = math.ceil(min_size / args.num_generations) + 1
    streamed = not hasattr(dataset, "__len__")
    rows = list(islice(dataset, _STREAMED_ROWS_READ)) if streamed else dataset

    per_generation = args.generation_batch_size // args.num_generations
    generations_per_epoch = max(len(rows) // per_generation, 1)
    cycle = args.steps_per_generation * args.num_iterations
    epochs = args.num_train_epochs
    if args.max_steps > 0:
        epochs = math.ceil(args.max_steps * args.gradient_accumulation_steps / cycle) / generations_per_epoch
    endless = streamed and len(rows) == _STREAMED_ROWS_READ
    passes = 1 if endless else math.ceil(epochs)
    if passes >= visits_needed or passes * max(Counter(map(row_key, rows)).values()) >= visits_needed:
        return None

    if endless:
        return f"Replay begins on a problem's visit {visits_needed}, so it needs the streamed dataset to repeat."
    steps_needed = (visits_needed - 1) * generations_per_epoch * cycle // args.gradient_accumulation_steps
    remedy = f"`max_steps` above {steps_needed}" if args.max_steps > 0 else f"`num_train_epochs` to {visits_needed}"
    return (
        f"This run can never replay: replay begins on a problem's visit {visits_needed}, and the run covers "
        f"{epochs:.2g} epochs of distinct problems. Raise {remedy}, or train on fewer problems."
    )
