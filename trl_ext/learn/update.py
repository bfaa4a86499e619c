"""The schedule of one generation's update: which rollouts reach the model, in which pass, on which process."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from trl_ext.learn.objective import Objective, moves_gradient
from trl_ext.learn.planning import Planner
from trl_ext.rollout import Rollout, Source


@dataclass(frozen=True)
class Pass:
    """One process's forward and backward pass. Every process has the same number, so collectives match."""

    rollouts: Sequence[Rollout]
    loss_rows: int = 1
    """The most rollouts that any process has in this round; TRL gathers metrics by row."""
    scale: float = 1.0
    main_tokens: int = 1
    entropy_weight: float | None = None
    """Of a token in the entropy bonus, unless the pass is one of TRL's micro-batches."""
    forwarded_tokens: int = 0
    """Over all processes, as are the rest."""
    has_advantage: bool = False
    replayed_tokens: int = 0


class Update:
    def __init__(self, objective: Objective, planner: Planner, is_regularised: bool, whole_micro_batches: bool) -> None:
        """`whole_micro_batches` is for losses with a statistic of the micro-batch, which every row then affects."""
        self._objective, self.planner, self._whole_micro_batches = objective, planner, whole_micro_batches
        rollouts = list(objective.micro_batch)
        self.rollouts = [r for r in rollouts if whole_micro_batches or moves_gradient(r, is_regularised)]
        self.skipped_share = 1 - len(self.rollouts) / max(len(rollouts), 1)

    def passes(self, steps: Collection[int], process: int) -> list[Pass]:
        """This process's part of the micro-batches of `steps`, which must lie within one optimizer step."""
        objective = self._objective
        pools: dict[Hashable, list[Rollout]] = {}
        for rollout in self.rollouts:
            if (place := objective.micro_batch[rollout]).step in steps:
                pools.setdefault(place if self._whole_micro_batches else objective.pool(rollout), []).append(rollout)
        splits = [[rows] if self._whole_micro_batches else self.planner.split(rows) for rows in pools.values()]

        passes = []
        for shares in self.planner.shard(rows for split in splits for rows in split):
            loss_rows = max(map(len, shares))
            scale = 1.0 if self._whole_micro_batches else objective.scale(shares[process], loss_rows)
            everyones = [rollout for rows in shares for rollout in rows]
            passes.append(
                Pass(
                    shares[process],
                    loss_rows,
                    scale,
                    objective.main_tokens,
                    None if self._whole_micro_batches else 1 / (scale * objective.tokens_per_micro_batch),
                    forwarded_tokens=sum(map(self.planner.tokens, shares)),
                    has_advantage=any(moves_gradient(rollout, is_regularised=False) for rollout in everyones),
                    replayed_tokens=sum(r.num_actions for r in everyones if r.source is Source.REPLAY),
                )
            )
        return passes
