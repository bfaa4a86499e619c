"""RL-PLUS (Dong et al., arXiv 2508.00222): a worked solution takes the place of one sample in each group.

One departure from the authors' code: a trace that does not fit is left out, where theirs is cut and scored as cut.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median_high

import torch
from datasets import Dataset
from torch import Tensor

from trl_ext.errors import InputError, require_choice
from trl_ext.functional import TRACE_ESTIMATORS, trace_weights
from trl_ext.plugin import Paper, Plugin
from trl_ext.rewards.reasoning import opens_thinking
from trl_ext.rollout import Group, Problem, Rollout, Source

_OUTCOMES = ("used", "missing", "too_long")
_ROWS_MEASURED = 256


@dataclass
class ExternalTraces(Plugin):
    column: str = "trace"
    """The dataset column that holds a worked solution, or null."""
    gamma: float = 0.5
    """The exponent of the exploration weight `(1 - p) ** gamma`, which is part of the `mis` estimator only."""
    estimator: str = "mis"
    """`mis`; the paper's ablations `estimate`, `oracle` and `proxy`; or `luffy`."""

    papers = (
        Paper(
            method="RL-PLUS",
            title="RL-PLUS: Countering Capability Boundary Collapse of LLMs in Reinforcement Learning with "
            "Hybrid-policy Optimization",
            authors="Yihong Dong and others",
            arxiv_id="2508.00222",
        ),
    )

    def __post_init__(self) -> None:
        require_choice("trace_estimator", self.estimator, TRACE_ESTIMATORS)
        if not 0 <= self.gamma < math.inf:
            raise InputError(f"The exploration gamma is {self.gamma}, but must be a finite number, 0 or more.")
        if self.estimator != "mis" and self.gamma not in (0, ExternalTraces.gamma):
            raise InputError(
                f"The {self.estimator!r} estimator has no exploration weight, so a gamma of {self.gamma} would do "
                "nothing. Remove it, or use the 'mis' estimator."
            )

    def setup(self) -> None:
        # If traces are too rare for the sample to have one, the first few stand for them.
        sizes = [*self._sizes(self._spread_problems())] or [*islice(self._sizes(self.run.problems()), 16)]
        if not sizes:
            raise InputError(f"No row has a trace in `{self.column}`. Add worked solutions, or use another method.")
        too_long = sum(length > self._room(problem) for problem, length in sizes)
        if too_long <= len(sizes) / 2:
            return
        lengths = [length for _, length in sizes]
        remedy = f"Set `max_completion_length` to {max(lengths)} for all of them, or {median_high(lengths)} for half"
        needed = max(len(problem.prompt_ids) + length for problem, length in sizes)
        if needed > (self.run.context_length or math.inf):
            remedy += f". The longest also needs a context of {needed} tokens, and has {self.run.context_length}"
        raise InputError(
            f"{too_long} of the {len(sizes)} traces measured are too long for the context or for "
            f"`max_completion_length={self.run.args.max_completion_length}`, and would be left out. {remedy}. To train "
            "without the long traces, replace them with null."
        )

    def propose(self, problem: Problem) -> Sequence[Sequence[int]]:
        ids = self._read(problem)
        outcome = "missing" if not ids else "used" if len(ids) <= self._room(problem) else "too_long"
        for name in _OUTCOMES:
            self.run.log(f"traces/{name}", float(name == outcome))
        return [ids] if outcome == "used" else []

    def record(self, groups: list[Group]) -> None:
        rewards = [r.reward for group in groups for r in group.rollouts if r.source is Source.EXTERNAL]
        self.run.log("traces/reward", float(torch.tensor(rewards).nanmean()))

    def reweight(self, rollout: Rollout, logps: Tensor, old_logps: Tensor) -> Tensor | None:
        if rollout.source is not Source.EXTERNAL:
            return None
        return trace_weights(logps, old_logps, self.estimator, self.gamma if self.estimator == "mis" else 0.0)

    def _spread_problems(self) -> Iterator[Problem]:
        """Rows from all over the dataset, which may be sorted by length. The first rows' prompts stand for theirs."""
        dataset, first = self.run.dataset, islice(self.run.problems(), _ROWS_MEASURED)
        if not isinstance(dataset, Dataset) or len(dataset) <= _ROWS_MEASURED:
            return first
        return (replace(each, row=dataset[i * len(dataset) // _ROWS_MEASURED]) for i, each in enumerate(first))

    def _sizes(self, problems: Iterator[Problem]) -> Iterator[tuple[Problem, int]]:
        return ((problem, len(ids)) for problem in problems if (ids := self._read(problem)))

    def _room(self, problem: Problem) -> float:
        in_context = (self.run.context_length or math.inf) - len(problem.prompt_ids)
        return min(in_context, self.run.args.max_completion_length or math.inf)

    def _read(self, problem: Problem) -> list[int]:
        """The tokens of the problem's trace; none if it has no trace."""
        if self.column not in problem.row:
            raise InputError(
                f"The training set has no `{self.column}` column, only {', '.join(problem.row)}. Add worked "
                "solutions under that name, or name their column with `trace_column` or `ExternalTraces(column=)`."
            )
        trace = problem.row[self.column]
        if trace is not None and not isinstance(trace, str):
            raise InputError(
                f"A row has a {type(trace).__name__} in `{self.column}`, but a trace is a string or null. "
                "`trl_ext.data.load_problems` converts the usual layouts."
            )
        return self._encode(trace or "", problem)

    def _encode(self, trace: str, problem: Problem) -> list[int]:
        tokenizer, stop_ids = self.run.tokenizer, self.run.stop_token_ids
        if opens_thinking(tokenizer, problem.prompt_ids):
            trace = re.sub(r"\A\s*<think>\n?", "", trace)
        stop_texts = tuple(filter(None, (tokenizer.decode([token]) for token in stop_ids)))
        while closing := next((text for text in stop_texts if trace.rstrip().endswith(text)), None):
            trace = trace.rstrip().removesuffix(closing)
        if not trace.strip():
            return []
        # A stop token quoted inside the trace stays text: no sampled completion could go on after the real one.
        quotes_stop = any(text in trace for text in stop_texts)
        ids = tokenizer(trace, add_special_tokens=False, split_special_tokens=quotes_stop, verbose=False)["input_ids"]
        return [*ids, stop_ids[0]]
