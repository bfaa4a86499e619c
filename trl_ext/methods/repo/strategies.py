"""Which stored completions to replay. Each strategy takes their rewards, oldest first, and returns positions."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import accumulate

type Strategy = Callable[[Sequence[float], int, random.Random], list[int]]


def _newest(rewards: Sequence[float], count: int, rng: random.Random) -> list[int]:
    return list(range(len(rewards) - count, len(rewards)))


def _best(rewards: Sequence[float], count: int, rng: random.Random) -> list[int]:
    """Ties go to the older entry."""
    return sorted(sorted(range(len(rewards)), key=lambda position: -rewards[position])[:count])


def _most_varied(rewards: Sequence[float], count: int, rng: random.Random) -> list[int]:
    """The greatest variance is always some lowest rewards with some highest. Ties: larger sum, then older entries."""
    ordered = sorted(rewards)
    sums = [*accumulate(map(Fraction, ordered), initial=Fraction())]  # exact, so that ties are real
    squares = [*accumulate((Fraction(reward) ** 2 for reward in ordered), initial=Fraction())]

    def merit(lowest: int) -> tuple[Fraction, Fraction]:
        first_high = len(ordered) - count + lowest
        total, total_squares = (prefix[lowest] + prefix[-1] - prefix[first_high] for prefix in (sums, squares))
        return count * total_squares - total**2, total

    lowest = max(range(count + 1), key=merit)
    wanted = Counter(ordered[:lowest] + ordered[len(ordered) - count + lowest :])
    positions = []
    for position, reward in enumerate(rewards):
        if wanted[reward]:
            wanted[reward] -= 1
            positions.append(position)
    return positions


STRATEGIES: dict[str, Strategy] = {
    "recency": _newest,
    "reward": _best,
    "variance": _most_varied,
    "full": lambda rewards, count, rng: list(range(len(rewards))),
    "random": lambda rewards, count, rng: sorted(rng.sample(range(len(rewards)), count)),
}
