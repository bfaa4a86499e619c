"""Checks that vLLM samples from the policy."""

from typing import override

import torch

from trl_ext.monitors.monitor import BatchEvent, Monitor

LARGE_SAMPLER_GAP = 0.05


class SamplerGapMonitor(Monitor):
    """Scores one row a process for this alone: a broken sampler earns equal rewards, which skip the update."""

    @override
    def on_batch(self, event: BatchEvent) -> None:
        learner = event.learner
        reported = {r: r.sampler_logps for r in event.batch.rollouts if r.sampler_logps is not None and r.num_actions}
        probed = sorted(reported, key=lambda r: r.num_actions)[len(reported) // 2 :][: event.batch.processes.count]
        if not probed:
            return
        if learner.sampler_filters:
            expected = {r: both[:, 0] - both[:, 1] for r, both in learner.score_filtered(probed).items()}
        else:
            expected = learner.score(probed)
        gap = float(torch.cat([(expected[r] - reported[r])[r.action_mask] for r in probed]).abs().nanmean())
        self.reporter.log("sampling/gap", gap)
        if not gap <= LARGE_SAMPLER_GAP:  # NaN too, which the correction passes over
            self.reporter.warn(
                f"vLLM's log-probs differ from the training model's by more than {LARGE_SAMPLER_GAP} a token (see "
                "`sampling/gap`), so the samples are not the policy's. Check that vLLM runs the same model at the same "
                "precision, that the weights sync, and that no penalty or bias changes its logits."
            )
