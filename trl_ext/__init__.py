"""Reinforcement-learning methods for language models, as plugins on a faster TRL `GRPOTrainer`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_ext.collect.episode_config import EpisodeConfig as EpisodeConfig
    from trl_ext.collect.seeds import held_out_states as held_out_states
    from trl_ext.collect.seeds import training_states as training_states
    from trl_ext.errors import InputError as InputError
    from trl_ext.errors import ServiceDown as ServiceDown
    from trl_ext.evaluation.config import EvalConfig as EvalConfig
    from trl_ext.evaluation.results import compare as compare
    from trl_ext.evaluation.run import evaluate as evaluate
    from trl_ext.methods.dynamic_sampling import DynamicSampling as DynamicSampling
    from trl_ext.methods.ei import ExpectedImprovement as ExpectedImprovement
    from trl_ext.methods.rapo import StepRetrieval as StepRetrieval
    from trl_ext.methods.repo import Replay as Replay
    from trl_ext.methods.rl_plus import ExternalTraces as ExternalTraces
    from trl_ext.methods.starpo import Critic as Critic
    from trl_ext.methods.starpo import VarianceFilter as VarianceFilter
    from trl_ext.plugin import History as History
    from trl_ext.plugin import Paper as Paper
    from trl_ext.plugin import Plugin as Plugin
    from trl_ext.plugin import Run as Run
    from trl_ext.presets import EIConfig as EIConfig
    from trl_ext.presets import EITrainer as EITrainer
    from trl_ext.presets import RAPOConfig as RAPOConfig
    from trl_ext.presets import RAPOTrainer as RAPOTrainer
    from trl_ext.presets import RePOConfig as RePOConfig
    from trl_ext.presets import RePOTrainer as RePOTrainer
    from trl_ext.presets import RLPlusConfig as RLPlusConfig
    from trl_ext.presets import RLPlusTrainer as RLPlusTrainer
    from trl_ext.presets import StarPOConfig as StarPOConfig
    from trl_ext.presets import StarPOTrainer as StarPOTrainer
    from trl_ext.rollout import Group as Group
    from trl_ext.rollout import Problem as Problem
    from trl_ext.rollout import Rollout as Rollout
    from trl_ext.rollout import Source as Source
    from trl_ext.rollout import Term as Term
    from trl_ext.trainer import GRPOTrainer as GRPOTrainer

# Importing torch and TRL takes seconds, so each name loads on first use.
_NAMES_BY_MODULE = {
    "collect.episode_config": ["EpisodeConfig"],
    "collect.seeds": ["held_out_states", "training_states"],
    "errors": ["InputError", "ServiceDown"],
    "evaluation.config": ["EvalConfig"],
    "evaluation.results": ["compare"],
    "evaluation.run": ["evaluate"],
    "methods.dynamic_sampling": ["DynamicSampling"],
    "methods.ei": ["ExpectedImprovement"],
    "methods.rapo": ["StepRetrieval"],
    "methods.repo": ["Replay"],
    "methods.rl_plus": ["ExternalTraces"],
    "methods.starpo": ["Critic", "VarianceFilter"],
    "plugin": ["History", "Paper", "Plugin", "Run"],
    "presets": [
        "EIConfig",
        "EITrainer",
        "RAPOConfig",
        "RAPOTrainer",
        "RePOConfig",
        "RePOTrainer",
        "RLPlusConfig",
        "RLPlusTrainer",
        "StarPOConfig",
        "StarPOTrainer",
    ],
    "rollout": ["Group", "Problem", "Rollout", "Source", "Term"],
    "trainer": ["GRPOTrainer"],
}
__all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    if name in ("data", "envs", "functional", "plots", "rewards", "tools"):
        return import_module(f"{__name__}.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
