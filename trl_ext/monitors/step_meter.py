"""Logs each optimizer step's seconds and tokens."""

from dataclasses import dataclass
from typing import Any, override

from trl_ext.monitors.monitor import Monitor

_PHASES = ("generate", "insert", "reward", "plugins", "score", "update", "optimizer")


@dataclass(eq=False)
class StepMeter(Monitor):
    effective_steps: int = 0

    @override
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.reporter.totals.clear()  # which also discards what evaluation added
        self._step_start = self.reporter.now()

    @override
    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_start = self.reporter.now()

    @override
    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        totals, log = self.reporter.totals, self.reporter.log
        totals["time/optimizer"] = self.reporter.now() - self._optimizer_start
        log("step_time", self._optimizer_start - self._step_start)
        for name in (*(f"time/{phase}" for phase in _PHASES), "tokens/generated", "tokens/forwarded"):
            log(name, totals[name])
        self.effective_steps += bool(totals["passes_with_advantage"])
        self.reporter.metrics()["effective_steps"] = [self.effective_steps]  # a running count, not to be averaged
        if totals["replayed_tokens"]:
            log("replay/clip_fraction", float(totals["clipped_replay"]) / totals["replayed_tokens"])
        if sampled := float(totals["sampled_rows"]):
            log("sampling/masked_rows", share := float(totals["masked_rows"]) / sampled)
            if share > 0.5:
                self.reporter.warn(
                    "vLLM's importance sampling correction masked most sampled rows (see `sampling/masked_rows`), and "
                    "those teach nothing. With long completions, try `vllm_importance_sampling_mode='token_truncate'`."
                )
