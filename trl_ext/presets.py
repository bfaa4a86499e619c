"""Each paper's trainer and config: its plugins, under its recommended settings."""

import copy
import inspect
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, make_dataclass
from functools import cache
from typing import Any, ClassVar

import trl

from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.errors import InputError, require_choice, require_count
from trl_ext.fields import setting
from trl_ext.methods.ei import ExpectedImprovement
from trl_ext.methods.rapo import StepRetrieval
from trl_ext.methods.repo import Replay
from trl_ext.methods.rl_plus import ExternalTraces
from trl_ext.methods.starpo import Critic, VarianceFilter
from trl_ext.plugin import Plugin
from trl_ext.trainer import GRPOTrainer


@dataclass
class PresetConfig(trl.GRPOConfig):
    """A `GRPOConfig` whose further fields describe plugins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.make_plugins()  # which checks their settings

    def make_plugins(self) -> list[Plugin]:
        return []


@dataclass
class EpisodePresetConfig(EpisodeConfig, PresetConfig):
    """One that also has the episode loop's settings."""

    def __post_init__(self) -> None:
        EpisodeConfig.__post_init__(self)
        PresetConfig.__post_init__(self)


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

    loss_type: str = setting("dr_grpo", "TRL's loss type.")
    scale_rewards: str = setting("none", "TRL's reward scaling.")
    epsilon: float = setting(math.inf, "The clipping range of sampled rows. Traces are never clipped.")
    trace_column: str = setting(ExternalTraces.column, "The dataset column that holds the worked solutions.")
    exploration_gamma: float = setting(ExternalTraces.gamma, "The exponent of the exploration weight.")
    trace_estimator: str = setting(ExternalTraces.estimator, "One of mis, estimate, oracle, proxy and luffy.")

    def make_plugins(self) -> list[Plugin]:
        traces = ExternalTraces(self.trace_column, self.exploration_gamma, self.trace_estimator)
        return [*super().make_plugins(), traces]


class RLPlusTrainer(PresetTrainer):
    """`GRPOTrainer` with `ExternalTraces`, set by an `RLPlusConfig`."""

    config_class = RLPlusConfig


@dataclass
class RePOConfig(PresetConfig):
    """RePO: the `grpo` loss, clipped, with advantages scaled by each group's spread."""

    loss_type: str = setting("grpo", "TRL's loss type.")
    scale_rewards: str = setting("group", "TRL's reward scaling.")
    epsilon: float = setting(0.2, "The clipping range of sampled and replayed rows.")
    replay_strategy: str = setting(Replay.strategy, "One of recency, reward, variance, full and random.")
    num_replay_samples: int | None = setting(Replay.num_samples, "Replayed rows a problem; by default G.")
    replay_capacity: int | None = setting(Replay.capacity, "Stored rows a problem; by default 2G.")
    replay_min_size: int | None = setting(Replay.min_size, "Stored rows that a problem needs; by default any.")
    replay_weight: float = setting(Replay.weight, "The weight of the replay term.")
    replay_advantages: str = setting(Replay.advantages, "split, or mixed for one baseline with the fresh rows.")
    replay_max_tokens: int = setting(Replay.max_tokens, "The bound on the buffer, at 8 bytes a token.")

    def make_plugins(self) -> list[Plugin]:
        replay = Replay(
            strategy=self.replay_strategy,
            num_samples=self.num_replay_samples,
            capacity=self.replay_capacity,
            min_size=self.replay_min_size,
            weight=self.replay_weight,
            advantages=self.replay_advantages,
            max_tokens=self.replay_max_tokens,
        )
        return [*super().make_plugins(), replay]


class RePOTrainer(PresetTrainer):
    """`GRPOTrainer` with `Replay`, set by a `RePOConfig`."""

    config_class = RePOConfig


@dataclass
class EIConfig(PresetConfig):
    """Expected-improvement advantages, unscaled."""

    scale_rewards: str = setting("none", "none, or batch. Scaling by group would undo the method.")
    retries: float = setting(ExpectedImprovement.retries, "Optimise the best of this many samples, in (0, G].")

    def make_plugins(self) -> list[Plugin]:
        if self.scale_rewards == "group":
            raise InputError("`scale_rewards='group'` would undo EI advantages. Use 'none' or 'batch'.")
        return [*super().make_plugins(), ExpectedImprovement(self.retries)]


class EITrainer(PresetTrainer):
    """`GRPOTrainer` with `ExpectedImprovement`, set by an `EIConfig`."""

    config_class = EIConfig


@dataclass
class StarPOConfig(EpisodePresetConfig):
    """StarPO-S: a critic, clip-higher and no KL penalty, over a token mean.

    The paper's variance filter is off, because it favours gambles: it keeps the groups in which one happened to pay.
    """

    loss_type: str = setting("dapo", "TRL's loss type.")
    scale_rewards: str = setting("none", "TRL's reward scaling, without a critic.")
    epsilon_high: float | None = setting(0.28, "The upper clipping range.")
    max_completion_length: int | None = setting(3600, "The most tokens after an episode's first observation.")
    num_generations_eval: int | None = setting(1, "Episodes from each held-out state.")
    max_turns: int | None = setting(5, "The most replies in an episode.")
    max_turn_length: int | None = setting(400, "The most tokens in a reply.")
    num_initial_states: int | None = setting(None, "Groups in each generation; by default one optimizer step's.")
    gradient_accumulation_steps: int | None = setting(None, "By default 1, or all of `num_initial_states`.")
    filter_keep_fraction: float = setting(1.0, "The share of groups kept. The paper's is 0.25.")
    filter_top_p: float | None = setting(VarianceFilter.top_p, "Or keep the groups that hold this share of variance.")
    use_critic: bool = setting(True, "PPO's advantages from a value model, in place of GRPO's.")
    critic_learning_rate: float = setting(Critic.learning_rate, "It stays constant.")
    critic_value_clip: float = setting(Critic.value_clip, "How far a value gains by moving within a generation.")
    gae_gamma: float = setting(Critic.gamma, "The discount from token to token.")
    gae_lambda: float = setting(Critic.lam, "GAE's lambda.")
    gae_bilevel: bool = setting(Critic.bilevel, "Estimate across turns first, and then within each.")
    gae_turn_gamma: float = setting(Critic.turn_gamma, "The discount from turn to turn, with `gae_bilevel`.")

    def __post_init__(self) -> None:
        if self.num_initial_states is not None:
            require_count("num_initial_states", self.num_initial_states)
            if self.generation_batch_size or self.steps_per_generation:
                raise InputError(
                    "`num_initial_states` sets `generation_batch_size` and `steps_per_generation`. Give one."
                )
            self.generation_batch_size: int = self.num_initial_states * self.num_generations
        if self.gradient_accumulation_steps is None:
            micro_batch = self.per_device_train_batch_size * int(os.environ.get("WORLD_SIZE", 1))
            self.gradient_accumulation_steps = max(
                (self.num_initial_states or 0) * self.num_generations // micro_batch, 1
            )
        super().__post_init__()

    def make_plugins(self) -> list[Plugin]:
        gae = self.gae_gamma, self.gae_lambda, self.gae_bilevel, self.gae_turn_gamma
        critic = Critic(self.critic_learning_rate, *gae, self.critic_value_clip)
        plugins = [*super().make_plugins(), VarianceFilter(self.filter_keep_fraction, self.filter_top_p)]
        return [*plugins, critic] if self.use_critic else plugins

    def unused_settings(self, has_env: bool) -> Iterator[tuple[str, str]]:
        """Each that was changed and has no effect, with what it needs."""
        for name in (f.name for f in fields(StarPOConfig) if f.name.startswith(("critic_", "gae_"))):
            if not self.use_critic and getattr(self, name) != getattr(StarPOConfig, name):
                yield name, "use_critic"
        for name in (f.name for f in fields(EpisodeConfig) if f.name != "stop_on_collapse"):
            if not has_env and getattr(self, name) != getattr(StarPOConfig, name):
                yield name, "env"


class StarPOTrainer(PresetTrainer):
    """`GRPOTrainer` with `VarianceFilter` and `Critic`, set by a `StarPOConfig`."""

    config_class = StarPOConfig


@dataclass
class RAPOConfig(EpisodePresetConfig):
    """RAPO as its authors ran it: a token mean, clip-higher and no KL penalty."""

    loss_type: str = setting("dapo", "TRL's loss type.")
    epsilon_high: float | None = setting(0.28, "The upper clipping range.")
    max_completion_length: int | None = setting(4096, "The most tokens after the prompt, results included.")
    step_buffer: str | None = setting(None, "A folder that `trl-ext buffer` wrote.")
    step_encoder: str | None = setting(StepRetrieval.encoder, "If given, it must be the buffer's encoder.")
    num_hybrid_generations: int | None = setting(None, "Episodes of a group that may retrieve; by default G/2.")
    retrieval_probability: float = setting(StepRetrieval.probability, "After each observation of such an episode.")
    retrieval_advantage_weight: float = setting(StepRetrieval.advantage_weight, "The paper's a.")
    importance_shaping: float = setting(StepRetrieval.importance_shaping, "The paper's m.")
    retrieval_combination: str = setting(StepRetrieval.combination, "multiplicative, or additive.")
    retrieval_reward: str = setting(StepRetrieval.reward, "paper, or one of its ablations.")
    retrieval_selection: str = setting(StepRetrieval.selection, "nearest, or random.")
    retrieval_top_k: int = setting(StepRetrieval.top_k, "Take the best-rewarded of this many nearest steps.")
    retrieval_min_reward: float | None = setting(StepRetrieval.min_reward, "Skip a step whose reward is lower.")
    retrieval_same_question: bool = setting(StepRetrieval.same_question, "Retrieve from the same question only.")
    retrieval_final_steps: bool = setting(StepRetrieval.final_steps, "False skips steps that hold an answer.")

    def make_plugins(self) -> list[Plugin]:
        named = {f.name.removeprefix("retrieval_"): f.name for f in fields(self) if f.name.startswith("retrieval_")}
        retrieval = StepRetrieval(
            self.step_buffer or "",
            num_hybrid=self.num_hybrid_generations,
            importance_shaping=self.importance_shaping,
            encoder=self.step_encoder,
            **{argument: getattr(self, name) for argument, name in named.items()},
        )
        return [*super().make_plugins(), retrieval]


class RAPOTrainer(PresetTrainer):
    """`GRPOTrainer` with `StepRetrieval`, set by a `RAPOConfig`."""

    config_class = RAPOConfig


# Where defaults differ, a later method's stand: replay needs its clipping, and EI its unscaled advantages.
CONFIG_BY_METHOD: dict[str, Any] = {
    "grpo": trl.GRPOConfig,
    "rl_plus": RLPlusConfig,
    "repo": RePOConfig,
    "starpo": StarPOConfig,
    "rapo": RAPOConfig,
    "ei": EIConfig,
}


def config_class_for(methods: Collection[str]) -> Any:
    """The config that has the fields and plugins of all these methods, whatever their order."""
    for method in methods:
        require_choice("method", method, CONFIG_BY_METHOD)
    presets = tuple(name for name in CONFIG_BY_METHOD if name in methods and name != "grpo")
    return _combined_class(presets) if len(presets) > 1 else CONFIG_BY_METHOD[presets[0] if presets else "grpo"]


@cache
def _combined_class(methods: tuple[str, ...]) -> type:
    bases = tuple(CONFIG_BY_METHOD[method] for method in methods)
    # Declared again, or one base's inherited defaults would hide another's own.
    own = {name: base.__dataclass_fields__[name] for base in bases for name in inspect.get_annotations(base)}
    declared = [(name, inherited.type, copy.copy(inherited)) for name, inherited in own.items()]
    # The trainer pickles its config, and pickle cannot find this class by name.
    namespace = {"__reduce__": lambda self: (_blank_config, (methods,), vars(self))}
    return make_dataclass("CombinedConfig", declared, bases=bases, namespace=namespace)


def _blank_config(methods: tuple[str, ...]) -> Any:
    return object.__new__(_combined_class(methods))
