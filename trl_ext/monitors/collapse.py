"""Notices RAGEN's two kinds of collapse (arXiv 2504.20073 and 2604.06268).

The rules for stopping are those of the authors' code, with a guard against luck. The warnings' thresholds are ours.
"""

from dataclasses import dataclass, field
from statistics import fmean

_BASELINE, _WARNING_RUN, _STOPPING_RUN = 10, 5, 10
_WARNING_SHARE, _STOPPING_SHARE = 0.25, 0.1
_FAILURES_RUNNING = 5
_SOLVED, _HOPELESS = 0.9, 0.01
_CLEAR_LEAD, _UNLIKELY = 0.2, 1e-5


@dataclass
class CollapseDetector:
    """Each method takes a measurement and may return a warning."""

    first_spreads: list[float] = field(default_factory=list)
    recent_spreads: list[float] = field(default_factory=list)
    generations: int = 0
    low_generations: int = 0
    low_running: int = 0
    first_entropy: float | None = None
    empty_selections: int = 0
    hopeless_evaluations: int = 0
    best_lead: float = 0.0
    variety_at_best: float = 0.0
    formulaic_measures: int = 0
    diagnosis: str | None = None

    @property
    def verdict(self) -> str | None:
        """Why the run should end now."""
        if self.empty_selections >= _FAILURES_RUNNING:
            return f"no group was kept in {_FAILURES_RUNNING} generations running"
        if self.hopeless_evaluations >= _FAILURES_RUNNING:
            return f"success was under {_HOPELESS:.0%} in {_FAILURES_RUNNING} evaluations running"
        if self._has_fallen and max(self.recent_spreads) < _STOPPING_SHARE * fmean(self.first_spreads):
            return f"rewards have hardly differed within groups for {_STOPPING_RUN} generations"
        return None

    @property
    def _has_fallen(self) -> bool:
        """Sparse rewards give long runs without spread by luck, so this one must be unlikely, going by the past."""
        chance = (self.low_generations - self.low_running + 1) / (self.generations - self.low_running + 2)
        return self.low_running >= _WARNING_RUN and chance**self.low_running < _UNLIKELY

    def see_generation(self, spread: float, success: float | None, entropy: float | None, kept: int) -> str | None:
        self.first_spreads = [*self.first_spreads, spread][:_BASELINE]
        self.recent_spreads = [*self.recent_spreads, spread][-_STOPPING_RUN:]
        self.first_entropy = entropy if self.first_entropy is None else self.first_entropy
        self.empty_selections = 0 if kept else self.empty_selections + 1
        baseline = fmean(self.first_spreads)
        is_low = spread <= _WARNING_SHARE * baseline
        self.generations, self.low_generations = self.generations + 1, self.low_generations + is_low
        self.low_running = self.low_running + 1 if is_low else 0

        before, is_solved = self.diagnosis, success is not None and success >= _SOLVED
        self.diagnosis = ("solved" if is_solved else "echo") if self._has_fallen and baseline else None
        if self.diagnosis in (None, before):
            return None
        latest = fmean(self.recent_spreads[-_WARNING_RUN:])
        fall = f"the spread of rewards within groups has fallen from {baseline:.3g} to {latest:.3g}"
        if is_solved:
            return f"The model now succeeds in {success:.0%} of episodes, and {fall}. Little is left to learn here."
        if entropy is not None and self.first_entropy is not None:
            fall += f", and entropy has gone from {self.first_entropy:.3g} to {entropy:.3g}"
        return (
            f"Training may be collapsing into an Echo Trap, where the model repeats itself: {fall}. Unless the task is "
            "solved, start a new run from an earlier checkpoint, with a lower learning rate or more groups a step."
        )

    def see_reasoning(self, accuracy: float, chance: float, conditional_entropy: float) -> str | None:
        lead = (accuracy - chance) / (1 - chance)
        if lead >= self.best_lead:
            self.best_lead, self.variety_at_best = lead, conditional_entropy
        has_faded = self.best_lead >= _CLEAR_LEAD and lead < _WARNING_SHARE * self.best_lead
        is_varied = conditional_entropy >= self.variety_at_best / 2
        self.formulaic_measures = self.formulaic_measures + 1 if has_faded and is_varied else 0
        if self.formulaic_measures != 2:
            return None
        return (
            "Template collapse may be beginning: the model's reasoning still varies, but no longer depends on what it "
            f"is shown. It points to its own prompt {accuracy:.0%} of the time, where chance is {chance:.0%}. Read "
            "the saved episodes to see whether that is so."
        )

    def see_evaluation(self, success: float) -> None:
        self.hopeless_evaluations = self.hopeless_evaluations + 1 if success < _HOPELESS else 0
