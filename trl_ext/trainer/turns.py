"""Answers the episode loop's turns with vLLM or `generate`, which keep nothing of ours between calls."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from accelerate.utils import gather_object

from trl_ext.engine.decoder import Request, Sample
from trl_ext.trainer.planning import PlanningTrainer


class TurnTakingTrainer(PlanningTrainer):
    def _sample_turn(self, requests: Mapping[int, Request], context_length: int | None) -> dict[int, Sample] | None:
        """Every process joins every call, since a server and sharded weights need them all.

        A call has one length limit, so replies are cut to their own afterwards, which changes no probability.
        """
        stops = set.intersection(*[set(request.stops) for request in requests.values()] or [set()])
        samples = {row: Sample() for row in requests}
        waiting, was_asked = list(requests), False
        while True:
            contexts = [[*requests[row].context, *samples[row].token_ids] for row in waiting]
            wanted = [requests[row].max_tokens - len(samples[row].token_ids) for row in waiting]
            needs = gather_object([(max(wanted), max(map(len, contexts)), stops)] if waiting else [])
            if not needs:
                return samples if was_asked else None
            most, longest, everyones_stops = zip(*needs, strict=True)
            # A server refuses a call in which any row could pass its context.
            limit = min(max(most), (context_length or math.inf) - max(longest))
            with self._reply_limits(int(limit), sorted(set.intersection(*everyones_stops))):
                completions, logps, _ = self._sample(contexts, 1)
            rows = zip(waiting, completions, logps or [[]] * len(waiting), strict=True)
            waiting = [row for row, ids, reported in rows if not requests[row].take(samples[row], ids, reported)]
            was_asked = True

    @contextmanager
    def _reply_limits(self, max_tokens: int, stops: list[str]) -> Iterator[None]:
        if self.use_vllm:
            holder, name = self.vllm_generation, "generation_kwargs"
            limited = holder.generation_kwargs | {"max_tokens": max_tokens} | ({"stop": stops} if stops else {})
        else:
            holder, name, limited = self.generation_config, "max_new_tokens", max_tokens
        unlimited = getattr(holder, name)
        setattr(holder, name, limited)
        try:
            yield
        finally:
            setattr(holder, name, unlimited)
