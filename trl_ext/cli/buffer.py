"""`trl-ext buffer`."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from accelerate.utils import gather_object
from tqdm import tqdm

from trl_ext.data.trajectories import read_trajectories
from trl_ext.errors import InputError, require_count
from trl_ext.methods.rapo.buffer import DEFAULT_ENCODER, best_of, write_buffer
from trl_ext.methods.rapo.buffer_files import require_vacant
from trl_ext.tools.encoder import Encoder
from trl_ext.tools.trajectory import Trajectory

_TEACHER_SAMPLES, _TEACHER_KEEPS = 16, 5


def run(arguments: Namespace, rest: Sequence[str]) -> None:
    """`rest` holds the files, or the overrides of the teacher's recipe."""
    if bool(arguments.teacher) == bool(rest and not rest[0].startswith("-")):
        raise InputError("Give either trajectory files or `--teacher RECIPE`.")
    flags = [word for word in rest if word.startswith("-")] + ["--num_samples"] * (arguments.num_samples is not None)
    if flags and not arguments.teacher:
        raise InputError(f"`{flags[0]}` is unknown, or needs `--teacher`.")
    for name in ("keep", "num_samples"):
        if getattr(arguments, name) is not None:
            require_count(name, getattr(arguments, name))
    require_vacant(arguments.output_dir)
    Path(arguments.output_dir).expanduser().mkdir(parents=True, exist_ok=True)

    if arguments.teacher:
        trajectories = _teach(arguments, rest)
        if trajectories is None:
            return
    else:
        trajectories = [trajectory for path in rest for trajectory in read_trajectories(path)]
        if arguments.keep and all(trajectory.reward is None for trajectory in trajectories):
            raise InputError("`--keep` chooses by reward, but no trajectory has one. Add a `reward` column.")
        trajectories = best_of(trajectories, arguments.keep) if arguments.keep else trajectories
    if arguments.whole_trajectories:
        trajectories = [replace(trajectory, steps=("".join(trajectory.steps),)) for trajectory in trajectories]
    write_buffer(trajectories, arguments.output_dir, arguments.encoder or DEFAULT_ENCODER)
    steps = sum(len(trajectory.steps) for trajectory in trajectories)
    print(f"Wrote {steps:,} steps of {len(trajectories):,} trajectories to {arguments.output_dir}")
    if rewards := [trajectory.reward for trajectory in trajectories if trajectory.reward is not None]:
        advice = "" if max(rewards) > 0 else " None earned anything, so they are unlikely to help."
        print(f"Their mean reward is {fmean(rewards):.3g}.{advice}")


def _teach(arguments: Namespace, overrides: Sequence[str]) -> list[Trajectory] | None:
    """The best of the recipe's model's episodes on its training questions; `None` on all processes but the first."""
    from trl_ext.cli.recipe_file import read_recipe
    from trl_ext.cli.settings import parse_settings
    from trl_ext.cli.train import build_trainer

    settings = parse_settings(read_recipe(arguments.teacher), overrides)
    if not (settings.data.env and settings.data.dataset_name):
        raise InputError("A teacher's recipe needs `env` and `dataset_name`.")
    arguments.encoder = arguments.encoder or getattr(settings.training, "step_encoder", None) or DEFAULT_ENCODER
    Encoder(arguments.encoder, "cpu")  # fails now, and not after hours of play
    # Nothing is trained, and the buffer does not exist yet.
    settings.training.make_plugins, settings.training.step_buffer = list, None
    trainer = build_trainer(settings)
    samples, keep = arguments.num_samples or _TEACHER_SAMPLES, arguments.keep or _TEACHER_KEEPS

    def best() -> Iterator[Trajectory]:
        for group in trainer.play(tqdm(trainer.train_dataset, "Questions"), samples):
            played = [Trajectory(e.question, tuple(e.steps), e.reward) for e in group if not e.failure]
            yield from best_of(played, keep)

    trajectories = gather_object(list(best()))
    return trajectories if trainer.accelerator.is_main_process else None
