"""Whether a run visits any problem often enough to replay it."""

import math
from collections import Counter
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from trl_ext.methods.repo.buffer import KEY_BYTES
from trl_ext.streams import STREAMED_ROWS_READ, rows_of

_SHARE_WORTH_REPLAYING = 0.05


def row_key(row: Mapping[str, Any], prompt_ids: tuple[int, ...] = ()) -> bytes:
    """Covers every column: the same prompt with another answer is another problem."""
    return blake2b(repr((prompt_ids, sorted(row.items()))).encode(), digest_size=KEY_BYTES).digest()


def why_replay_is_out_of_reach(args: Any, dataset: Any, visits_needed: int) -> str | None:
    if dataset is None:
        return (
            "Each group gets a new state, so replay happens only where a first observation recurs. For a fixed pool of "
            "states, pass `train_dataset=trl_ext.training_states(n)`, or set `train_size` in a recipe."
        )
    streamed = not hasattr(dataset, "__len__")
    rows = list(rows_of(dataset)) if streamed else dataset
    endless = streamed and len(rows) == STREAMED_ROWS_READ

    generations_per_epoch = max(len(rows) // (args.generation_batch_size // args.num_generations), 1)
    micro_steps_per_epoch = generations_per_epoch * args.steps_per_generation * args.num_iterations
    steps_per_epoch = math.ceil(micro_steps_per_epoch / args.gradient_accumulation_steps)
    epochs = args.max_steps / steps_per_epoch if args.max_steps > 0 else args.num_train_epochs
    passes = 1 if endless else math.ceil(epochs)
    if passes >= visits_needed:
        return None
    # Repeated rows come round sooner.
    counts = Counter(map(row_key, rows_of(rows)))
    replays = sum(max(passes * copies - visits_needed + 1, 0) for copies in counts.values())
    if replays >= _SHARE_WORTH_REPLAYING * passes * len(rows):
        return None

    if endless:
        return f"Replay begins on a problem's visit {visits_needed}, so it needs the streamed dataset to repeat."
    remedy = f"`num_train_epochs` to {visits_needed}"
    if args.max_steps > 0:
        remedy = f"`max_steps` above {(visits_needed - 1) * steps_per_epoch}"
    return (
        f"This run can {'hardly' if replays else 'never'} replay: replay begins on a problem's visit {visits_needed}, "
        f"and the run covers {epochs:.2g} epochs. Raise {remedy}, or train on fewer problems."
    )
