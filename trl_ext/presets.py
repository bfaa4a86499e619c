"""Each paper's trainer and config: its plugins, under its recommended settings."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import trl

from trl_ext.errors import InputError
from trl_ext.methods.rl_plus import ExternalTraces
from trl_ext.plugin import Plugin
from trl_ext.trainer import GRPOTrainer


def _setting(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class PresetConfig(trl.GRPOConfig):
    """A `GRPOConfig` whose further fields describe plugins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.make_plugins()  # which checks their settings

    def make_plugins(self) -> list[Plugin]:
        return []


class PresetTrainer(GRPOTrainer):
    config_class: ClassVar[type[PresetConfig]]

    def __init__(self, model: Any, reward_funcs: Any = None, args: Any = None, *more_args: Any, **kwargs: Any) -> None:
        if args is None:
            args = self.config_class()
        if not isinstance(args, self.config_class):
            raise InputError(
                f"{type(self).__name__} takes `args={self.config_class.__name__}(...)`, not a {type(args).__name__}. "
                "To keep your config, use `trl_ext.GRPOTrainer` with `plugins=[...]`."
            )
        super().__init__(model, reward_funcs, args, *more_args, **kwargs)


@dataclass
class RLPlusConfig(PresetConfig):
    """RL-PLUS as its authors released it: `dr_grpo`, unscaled advantages and no clipping."""

    loss_type: str = _setting("dr_grpo", "TRL's loss type.")
    scale_rewards: str = _setting("none", "TRL's reward scaling.")
    epsilon: float = _setting(math.inf, "The clipping range of sampled rows. Traces are never clipped.")
    trace_column: str = _setting(ExternalTraces.column, "The dataset column that holds the worked solutions.")
    exploration_gamma: float = _setting(ExternalTraces.gamma, "The exponent of the exploration weight.")
    trace_estimator: str = _setting(ExternalTraces.estimator, "One of mis, estimate, oracle, proxy and luffy.")

    def make_plugins(self) -> list[Plugin]:
        traces = ExternalTraces(self.trace_column, self.exploration_gamma, self.trace_estimator)
        return [*super().make_plugins(), traces]


class RLPlusTrainer(PresetTrainer):
    """`GRPOTrainer` with `ExternalTraces`, set by an `RLPlusConfig`."""

    config_class = RLPlusConfig
