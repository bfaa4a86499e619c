"""Hands the samples of `evaluate()` to `PassRates`, and saves what an adapter needs in order to be evaluated."""

from functools import partial
from itertools import batched
from typing import Any, override

from accelerate.utils import gather_object, is_peft_model

from trl_ext.data.checks import column_of, first_row
from trl_ext.engine.cycle import Cycle
from trl_ext.measures import problem_key
from trl_ext.models.adapter_base import complete_adapter_folder
from trl_ext.trainer.diagnostics import DiagnosingTrainer
from trl_ext.trainer.episodes import env
from trl_ext.trainer.pass_rates import HeldOutSample, PassRates


class EvaluatingTrainer(DiagnosingTrainer):
    def _set_up_evaluation(self, pass_reward: str | None, pass_threshold: float) -> None:
        self._held_out_groups: list[tuple[HeldOutSample, ...]] = []
        self._pass_rates = rates = PassRates(
            self.reward_funcs,
            self.reward_func_names,
            pass_reward=pass_reward,
            pass_threshold=pass_threshold,
            env_reward=None if self._env is None else env,
            warn=self._say_once,
        )
        args = self.args
        rates.check_best_metric(args.metric_for_best_model, self.num_generations_eval, args.load_best_model_at_end)
        for name, dataset in self._named_datasets().items() if self.accelerator.is_main_process else ():
            if "answer" in first_row(dataset, name):
                rates.list_unreadable_golds(name, partial(column_of, dataset, "answer"))

    def _plan(self, micro_batches: list[dict[str, Any]]) -> Cycle:
        cycle = super()._plan(micro_batches)
        if not self.model.training:
            self._held_out_groups += batched(gather_object(self._own_samples()), self._group_size, strict=True)
        return cycle

    def _own_samples(self) -> list[HeldOutSample]:
        round_ = self._round
        first = self.accelerator.process_index * len(round_.rows)
        rewards = round_.rewards_per_function[first : first + len(round_.rows)].tolist()
        if self._env is None:
            columns = zip(map(problem_key, round_.rows), rewards, round_.completions, round_.scored_rows, strict=True)
            return [HeldOutSample(*each) for each in columns]
        return [
            HeldOutSample(
                problem_key(episode.options | {"noise_seed": None}),
                scores,
                env=episode.name,
                success=self._success(episode),
                failed=episode.failure is not None,
            )
            for episode, scores in zip(self._episodes, rewards, strict=True)
        ]

    @override
    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._held_out_groups = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics, self._held_out_groups = self._pass_rates.metrics(self._held_out_groups), []
        if "episodes/success" in metrics:  # logged with the other measures of episodes
            self._metrics["eval"]["episodes/success"] = [metrics.pop("episodes/success")]
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    @override
    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if is_peft_model(model := self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
            complete_adapter_folder(model, output_dir or self.args.output_dir, state_dict, self.args.trust_remote_code)
