"""Every method, for the tests that each must pass: processes, vLLM and resuming. A new method adds its row here."""

from functools import partial

from formula import best_of_advantages, leads_with_trace, newest
from small_envs import Digits, digit_steps

from trl_ext import (
    Critic,
    DynamicSampling,
    EpisodeConfig,
    ExpectedImprovement,
    ExternalTraces,
    Replay,
    StepRetrieval,
    VarianceFilter,
)

_EI = {"advantages_of": partial(best_of_advantages, retries=2)}

OPTIONS = {
    "grpo": lambda: {},
    "rl_plus": lambda: {"plugins": [ExternalTraces()]},
    "repo": lambda: {"plugins": [Replay()]},
    "ei": lambda: {"plugins": [ExpectedImprovement()], "scale_rewards": "none"},
    "combined": lambda: {"plugins": [ExternalTraces(), Replay(), ExpectedImprovement()], "scale_rewards": "none"},
    "starpo": lambda: (
        {"plugins": [VarianceFilter(0.7), Critic(1e-3, bilevel=True)], "scale_rewards": "none", "env": Digits}
        | {"episodes": EpisodeConfig(max_turn_length=4), "max_completion_length": 40}
    ),
    "dynamic": lambda: {"plugins": [DynamicSampling(3, revisit_probability=0.5)], "shuffle_dataset": True},
    "rapo": lambda: (
        {"plugins": [StepRetrieval(digit_steps(), probability=0.7)], "env": Digits}
        | {"episodes": EpisodeConfig(max_turn_length=4), "max_completion_length": 200}
    ),
}
"""Each makes fresh options for `harness.train`."""

FORMULAS = {
    "grpo": {},
    "rl_plus": {"is_trace": leads_with_trace},
    "repo": {"replay": newest(4)},
    "ei": _EI,
    "combined": {"is_trace": leads_with_trace, "replay": newest(4), **_EI},
}
"""Options for `formula.assert_follows_objective`, for the methods that it covers."""
