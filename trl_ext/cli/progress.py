"""The command line's progress bar."""

from typing import Any, override

from transformers import ProgressCallback


class RewardProgress(ProgressCallback):
    """Shows the reward on the bar and a short line a log. `trainer_state.json` has every metric."""

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.training_bar is None:
            return
        if logs.get("reward") is not None:
            self.training_bar.set_postfix(reward=f"{logs['reward']:.3f}")
        if line := _summary(logs):
            self.training_bar.write(f"step {state.global_step}: {line}")


def _summary(logs: dict[str, Any]) -> str:
    names = ("reward", "traces/reward", "episodes/success", "eval_reward", "eval_episodes/success", "grad_norm")
    parts = [f"{name} {logs[name]:.3g}" for name in names if logs.get(name) is not None]
    for prefix, style in (("time/", "{name} {value:.1f}s"), ("tokens/", "{value:.0f} tokens {name}")):
        shown = {name.removeprefix(prefix): value for name, value in logs.items() if name.startswith(prefix)}
        parts += [style.format(name=name, value=value) for name, value in shown.items() if value >= 0.05]
    return ", ".join(parts)
