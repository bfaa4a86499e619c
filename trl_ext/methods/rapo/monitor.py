"""Notices a run that never retrieves, or that wins by copying retrieved answers."""

from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev

_UNLIKELY = 1e-4
_LEADS_RUNNING = 5


class RetrievalMonitor:
    def __init__(self, probability: float, shows_answers: bool) -> None:
        self._probability, self._shows_answers = probability, shows_answers
        self._chances, self._has_retrieved, self._leads = 0, False, 0

    def see(self, hybrids: int, helped: Sequence[float], on_policy: Sequence[float]) -> Iterator[str]:
        """Takes a generation's count of hybrid episodes, the rewards of those that retrieved, and the others'."""
        self._chances += hybrids
        self._has_retrieved |= bool(helped)
        # Halved, to allow for episodes of one step.
        if not self._has_retrieved and (1 - self._probability / 2) ** self._chances < _UNLIKELY:
            yield (
                "Nothing has been retrieved yet, so this is plain GRPO. Check that episodes go past their first step, "
                "that `max_completion_length` has room for another, and that the retrieval settings leave any."
            )
        if helped and on_policy:
            is_far_ahead = fmean(helped) - fmean(on_policy) > 1.5 * pstdev([*helped, *on_policy])
            self._leads = self._leads + 1 if is_far_ahead else 0
        if self._shows_answers and self._leads >= _LEADS_RUNNING:
            yield (
                "Episodes that retrieve keep scoring far above those that cannot, so the model may be copying the "
                "teacher's answers, which evaluation will not show it. Judge the run by its evaluations. "
                "`retrieval_final_steps=False` skips the retrievals that would show an answer."
            )
