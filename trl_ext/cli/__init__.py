"""The `trl-ext` command. Heavy imports wait until a subcommand runs."""

import argparse
import sys
from collections.abc import Sequence

from trl_ext.errors import InputError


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
    arguments = parser.parse_args(argv)

    try:
        from trl_ext.cli.recipe_file import read_recipe

        recipe = read_recipe(arguments.recipe)

        from trl_ext.cli.train import run

        run(recipe, arguments.overrides)
    except (InputError, OSError) as error:  # the second: unreadable weights, a full disk
        sys.exit(f"trl-ext: error: {error}")
