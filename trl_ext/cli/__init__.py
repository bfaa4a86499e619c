"""The `trl-ext` command. Heavy imports wait until a subcommand runs."""

import argparse
import signal
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from trl_ext.errors import InputError, ServiceDown, safe_text

# Each module's `main(argv)` parses its own flags.
_COMMANDS = {
    "recipes": ("recipes", "list the packaged recipes, or copy them out"),
    "eval": ("evaluate", "measure a model's pass@k, or compare two models"),
    "plot": ("plot", "draw runs and evaluations"),
    "reppo": ("reppo", "train RePPO or a baseline on a control task"),
    "bandit": ("bandit", "run ReMax and its baselines on bandits"),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="trl-ext", description="Post-train language models with plugins on TRL.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a model from a recipe",
        description="Train a model from a recipe. For a list of its fields, run: trl-ext train RECIPE --help",
    )
    train.add_argument("recipe", help="a YAML file, or the name of a packaged recipe such as `quickstart`")
    train.add_argument("overrides", nargs=argparse.REMAINDER, help="`--field value` overrides the recipe's field")
    train.set_defaults(run=_train)

    buffer = commands.add_parser(
        "buffer",
        help="build RAPO's step buffer",
        description="Build RAPO's step buffer from JSONL, JSON or Parquet trajectories, or by running a teacher model.",
        usage="%(prog)s (TRAJECTORIES ... | --teacher RECIPE [--field value ...]) --output_dir OUTPUT_DIR [options]",
        allow_abbrev=False,
    )
    buffer.add_argument("--output_dir", required=True, help="the buffer's folder")
    buffer.add_argument("--teacher", help="a recipe, whose model plays its `env`; further flags override its fields")
    buffer.add_argument("--num_samples", type=int, help="the teacher's episodes for each question (default: 16)")
    buffer.add_argument("--keep", type=int, help="the best of each question's to keep (default: 5, or all of a file's)")
    buffer.add_argument("--encoder", help="a sentence-transformers model (default: all-MiniLM-L6-v2)")
    buffer.add_argument("--whole_trajectories", action="store_true", help="store each as one step, as an ablation")
    buffer.set_defaults(run=_buffer)

    for name, (module, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False).set_defaults(run=partial(_hand_over, module))

    arguments, unknown = parser.parse_known_args(argv)
    try:
        arguments.run(arguments, unknown)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (InputError, ServiceDown) as error:
        sys.exit(safe_text(f"trl-ext: error: {error}"))
    except OSError as error:  # a full disk, unreadable weights, or a timeout in the user's own code
        _print_traceback(error)
        sys.exit(safe_text(f"trl-ext: error: {str(error) or type(error).__name__}"))
    except Exception:
        sys.excepthook = lambda _kind, error, _traceback: _print_traceback(error)
        raise


def _print_traceback(error: BaseException) -> None:
    print(safe_text("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _hand_over(module: str, _: argparse.Namespace, argv: list[str]) -> None:
    command = import_module(f"{__name__}.{module}")
    command.main(argv)


def _train(arguments: argparse.Namespace, early_overrides: list[str]) -> None:
    from trl_ext.cli.recipe_file import read_recipe

    recipe = read_recipe(arguments.recipe)

    from trl_ext.cli.train import run

    run(recipe, [*early_overrides, *arguments.overrides], arguments.recipe)


def _buffer(arguments: argparse.Namespace, rest: list[str]) -> None:
    from trl_ext.cli.buffer import run

    run(arguments, rest)
