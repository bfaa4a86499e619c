"""The trainer's hooks for checkpoints. `checkpointing.py` does the work."""

import random
from dataclasses import asdict, replace
from functools import partial
from typing import Any, override

from torch import nn

from trl_ext.episodes.collapse import CollapseWatch
from trl_ext.trainer.checkpointing import Checkpointing
from trl_ext.trainer.evaluation import EvaluatingTrainer
from trl_ext.trainer.generators import evaluation_draws_undone
from trl_ext.trainer.run_state import RunState
from trl_ext.trainer.weight_files import dtypes_kept, load_renamed_weights, whole_state_dict


class ResumingTrainer(EvaluatingTrainer):
    _rng: random.Random
    _buffered_inputs: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.checkpointing = Checkpointing(self, self._env, self._say_once)

    @override
    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *args: Any,
        resume_with_changes: bool = False,
        **kwargs: Any,
    ) -> Any:
        """`resume_from_checkpoint="auto"` resumes if `output_dir` has a checkpoint, and starts otherwise.

        `resume_with_changes` allows another base model, training set, reward or optimizer than the checkpoint's.
        """
        try:
            with self.checkpointing.training(resume_from_checkpoint, trial, resume_with_changes) as folder:
                return super().train(folder, trial, *args, **kwargs)
        finally:
            self._last_loaded_step = -1  # the best model may have been loaded

    @override
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with evaluation_draws_undone(self._rng, self.accelerator.device, self.is_in_train):
            return super().evaluate(*args, **kwargs)

    @override
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self.checkpointing.loader.note_settings(super().create_optimizer(*args, **kwargs))

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with whole_state_dict(self.accelerator, self.is_fsdp_enabled and not (_internal_call and output_dir)):
            super().save_model(output_dir, _internal_call)

    @override
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.checkpointing.save(partial(super()._save_checkpoint, model, trial))

    @override
    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        if self._is_sharded or not load_renamed_weights(self.model, folder):
            with dtypes_kept(self.model):
                super()._load_from_checkpoint(folder, model)

    @override
    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.checkpointing.loader.start(*super()._init_training_state(*args, **kwargs))

    @property
    def _is_mid_cycle(self) -> bool:
        return self._step % (self.args.steps_per_generation * self.num_iterations) != 0

    def _state(self) -> RunState:
        return RunState(
            micro_steps=self._step,
            cycle=self._cycle if self._is_mid_cycle and self._buffered_inputs is not None else None,
            rng=self._rng.getstate(),
            effective_steps=self._meter.effective_steps,
            collapse_watch=None if self._watch is None else asdict(self._watch),
            entropy_control=(self.entropy_coef, self._last_world_entropy) if self.use_adaptive_entropy else None,
        )

    def _restore(self, state: RunState) -> None:
        """Called as every `train()` begins, resumed or not. It also clears what an abandoned step has left."""
        self._step, self._meter.effective_steps = state.micro_steps, state.effective_steps
        self._rng.setstate(state.rng)
        self._recording = self._entropy_window_stats = None
        # vLLM is synced when the step's number changes, and loading a checkpoint changes the weights without that.
        self._last_loaded_step = -1
        if self._watch is not None:
            self._watch = CollapseWatch(**state.collapse_watch or {})
        if self.use_adaptive_entropy and state.entropy_control:
            self.entropy_coef, self._last_world_entropy = state.entropy_control
        # Given any buffer, TRL keeps our count of micro-steps. Its own guess is wrong after an epoch's short last step.
        must_generate = state.cycle is None and self._is_mid_cycle
        self._buffered_inputs = None if must_generate else [None] * self.args.steps_per_generation
        if state.cycle is not None:
            self._max_tokens = self._max_tokens_per_pass or state.cycle.max_tokens
            cycle = replace(state.cycle, max_tokens=self._max_tokens)
            self.model.train()  # which decides where metrics go
            self._begin_cycle(self._with_reference_logps(cycle) if self.beta != 0 else cycle)  # it may have been 0
