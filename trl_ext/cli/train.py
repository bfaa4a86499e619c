"""`trl-ext train`."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import trl
from transformers import ProgressCallback

from trl_ext.cli.datasets import load_datasets
from trl_ext.cli.hardware import warn_of_rounded_updates
from trl_ext.cli.held_out_summary import held_out_lines
from trl_ext.cli.output_folder import checkpoint_to_start_from, remove_replaced_checkpoints, save_final_model
from trl_ext.cli.progress import RewardProgress
from trl_ext.cli.recipe_file import read_yaml_value
from trl_ext.cli.settings import Settings, parse_settings, saved_model
from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.data.loading import default_reward
from trl_ext.envs.factory import env_factory, reward_named
from trl_ext.errors import InputError
from trl_ext.evaluation.evaluated_model import read_chat_template
from trl_ext.evaluation.identity import name_of
from trl_ext.methods.rapo.buffer import DEFAULT_ENCODER, write_buffer
from trl_ext.plots import plot
from trl_ext.secret_settings import mentions_secret
from trl_ext.tools.crates import CRATES, crate_trajectories
from trl_ext.trainer import GRPOTrainer
from trl_ext.trainer.checkpoint_folders import claimed
from trl_ext.trainer.distributed import on_first_process
from trl_ext.trainer.signals import Signals


def run(recipe: Mapping[str, Any], overrides: Sequence[str], recipe_name: str) -> None:
    settings = parse_settings(recipe, overrides)
    folder = Path(settings.training.output_dir)
    # Before the slow part, and again under the lock that lasts until the model is saved.
    with claimed(folder) if on_first_process(folder.exists) else nullcontext():
        checkpoint_to_start_from(settings)
    trainer = build_trainer(settings)
    trainer.checkpointing.resume_command = partial(_resume_command, [recipe_name, *overrides], settings.training)
    with claimed(folder):
        _train(trainer, settings, on_first_process(partial(checkpoint_to_start_from, settings)))


def _resume_command(words: Sequence[str], args: Any, checkpoint: Path) -> str:
    flag = ["--resume_from_checkpoint", str(checkpoint)]  # the last of a repeated flag counts
    if args.world_size > 1 or mentions_secret(" ".join(words)):
        return f"run the same command with this at its end: {shlex.join(flag)}"
    return f"run: {shlex.join(['trl-ext', 'train', *words, *flag])}"


def _train(trainer: GRPOTrainer, settings: Settings, checkpoint: str | None) -> None:
    args, say = trainer.args, trainer.accelerator.print
    precision = "bfloat16" if args.bf16 else "float16" if args.fp16 else "the weights' precision"
    data = settings.data
    size = f"{len(trainer.train_dataset)} problems" if data.dataset_name or data.train_size else "new states each step"
    say(f"Training on {args.device.type}, {size}, computing in {precision}.")
    if checkpoint:
        say(f"Resuming from {checkpoint}.")

    evaluates = trainer.eval_dataset is not None
    if args.eval_on_start is None:  # inside `train`, since FSDP and DeepSpeed wrap the model for whichever comes first
        args.eval_on_start = evaluates and checkpoint is None
    with Signals() as signals:  # one that comes after the last step waits until the model is saved
        trainer.train(checkpoint, resume_with_changes=settings.engine.resume_with_changes)
        save_final_model(trainer, signals)
        if settings.engine.overwrite_output_dir and args.should_save:
            remove_replaced_checkpoints(settings, trainer.checkpointing.run)
    if args.push_to_hub:
        trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)
    if evaluates:
        step = trainer.state.global_step
        if args.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
            step = int(best.rpartition("-")[2])
            say(f"The model is that of step {step}, which had the best `{args.metric_for_best_model}`.")
        by_step = {log["step"]: log for log in reversed(trainer.state.log_history) if "eval_reward" in log}
        after = by_step.get(step) or trainer.evaluate()
        say("\n".join(held_out_lines(by_step.get(0), after, shows_reward=bool(settings.engine.reward_funcs))))
    trainer.save_state()
    say(f"The model and trainer_state.json are in {args.output_dir}")
    if trainer.is_world_process_zero() and any(log.get("reward") is not None for log in trainer.state.log_history):
        state = Path(args.output_dir, "trainer_state.json")  # not the folder, which may hold other runs
        say("The learning curve is", *plot(state, args.output_dir, kinds=["learning"]))
    if not (args.use_vllm and args.vllm_mode == "colocate"):  # vLLM ends the process groups, and fails if they are gone
        trainer.accelerator.end_training()


def build_trainer(settings: Settings) -> GRPOTrainer:
    model, args = settings.model, settings.training
    env, eval_env = (
        env_factory(read_yaml_value(s)) if s else None for s in (settings.data.env, settings.data.eval_env)
    )
    train_dataset, eval_dataset = load_datasets(settings.data)
    per_generation = args.generation_batch_size // args.num_generations
    if train_dataset is not None and len(train_dataset) < per_generation:
        raise InputError(
            f"There are {len(train_dataset)} training problems, and one batch takes {per_generation}. Add problems, "
            "or lower `per_device_train_batch_size` or `gradient_accumulation_steps`."
        )
    evaluating = {
        "eval_env": eval_env,
        "eval_strategy": args.eval_strategy != "no",
        "eval_on_start": args.eval_on_start,
    }
    if eval_dataset is None and (name := next(filter(evaluating.get, evaluating), None)):
        raise InputError(f"`{name}` is set, but there is nothing to evaluate on. Set `eval_size`.")
    group_size, batch = args.num_generations_eval or args.num_generations, args.eval_batch_size * args.world_size
    if eval_dataset is not None and batch % group_size:
        raise InputError(f"Set `per_device_eval_batch_size` to a multiple of `num_generations_eval` ({group_size}).")

    if getattr(args, "step_buffer", None) == CRATES:
        args.step_buffer = os.path.join(args.output_dir, "steps")
        with args.main_process_first(local=False):
            if not os.path.exists(os.path.join(args.step_buffer, "step_buffer")):
                write_buffer(crate_trajectories(), args.step_buffer, args.step_encoder or DEFAULT_ENCODER, args.device)

    engine = settings.engine
    rewards = engine.reward_funcs or ([] if env else [default_reward(str(settings.data.dataset_name), train_dataset)])
    loading = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    args.model_init_kwargs = {k: v for k, v in loading.items() if v is not None} | (args.model_init_kwargs or {})
    deciding = engine.pass_reward
    trainer = GRPOTrainer(
        model.model_name_or_path,
        [reward_named(name) for name in rewards] or None,
        args,
        train_dataset,
        eval_dataset,
        processing_class=_tokenizer(settings) if engine.chat_template_path else None,
        peft_config=trl.get_peft_config(model),
        quantization_config=trl.get_quantization_config(model),
        plugins=engine.plugins(),
        env=env,
        eval_env=eval_env,
        episodes=None if settings.episodes == EpisodeConfig() else settings.episodes,
        max_tokens_per_pass=engine.max_tokens_per_pass,
        pass_reward=deciding if deciding in (None, "env") else name_of(reward_named(str(deciding))),
        pass_threshold=engine.pass_threshold,
    )
    trainer.eval_dataset = eval_dataset  # none unless the recipe asks
    warn_of_rounded_updates(trainer.model, args)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(RewardProgress)
    return trainer


def _tokenizer(settings: Settings) -> Any:
    processor = saved_model(settings).processor(padding_side="left")
    processor.chat_template = read_chat_template(str(settings.engine.chat_template_path))
    return processor
