"""The settings of the episode loop and its diagnostics."""

from dataclasses import dataclass

from trl_ext.errors import InputError, require_count, require_flag, require_number
from trl_ext.fields import setting

LONGEST_OBSERVATION = 4096


@dataclass(kw_only=True)
class LoopConfig:
    """`max_completion_length` bounds all that follows an episode's first observation, later observations included."""

    max_turns: int | None = setting(None, "The most replies in an episode.")
    max_turn_length: int | None = setting(None, "The most tokens in a reply.")
    max_observation_length: int | None = setting(None, "In tokens; by default 4,096, or half a shorter context.")
    env_timeout: float = setting(300.0, "Seconds that a `reset` or `step` may take.")
    env_threads: bool = setting(True, "Give each environment a thread. Without one, it has no time limit.")

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_turn_length", "max_observation_length"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require_number("env_timeout", self.env_timeout, 0.001, 1e6)
        require_flag("env_threads", self.env_threads)
        if not self.env_threads and self.env_timeout != LoopConfig.env_timeout:
            raise InputError("`env_timeout` needs `env_threads`. Remove one of the two settings.")


@dataclass(kw_only=True)
class EpisodeConfig(LoopConfig):
    """The loop's settings, and those of the diagnostics in training."""

    diagnostics_steps: int = setting(5, "Generations between saved episodes and measures of reasoning; 0 for none.")
    diagnostics_samples: int = setting(64, "How many episodes' reasoning is measured.")
    stop_on_collapse: bool = setting(False, "End the run when training has collapsed.")

    def __post_init__(self) -> None:
        LoopConfig.__post_init__(self)
        require_count("diagnostics_steps", self.diagnostics_steps, 0)
        require_count("diagnostics_samples", self.diagnostics_samples, 2)
        require_flag("stop_on_collapse", self.stop_on_collapse)
