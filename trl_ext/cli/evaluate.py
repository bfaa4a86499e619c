"""`trl-ext eval`."""

import os
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from trl_ext.cli.parser import Parser
from trl_ext.cli.recipe_file import read_yaml_value
from trl_ext.errors import InputError
from trl_ext.evaluation.config import EvalConfig


def main(argv: list[str]) -> None:
    arguments = _parse(argv)
    from trl_ext.evaluation.results import Evaluation, compare

    compared = [Evaluation.load(folder) for folder in arguments.compare]
    if arguments.model_name_or_path:
        compared.append(_evaluate(arguments))
        print(compared[-1])
    if len(compared) == 2:
        comparison = compare(*compared)
        print(comparison)
        if arguments.output_dir:
            file = Path(arguments.output_dir, "comparison.json").expanduser()
            comparison.save(file, {"format": "trl-ext-comparison", "version": 1})
    if arguments.output_dir:
        print(f"The results are in {arguments.output_dir}")


def _evaluate(arguments: Namespace) -> Any:
    config = EvalConfig(**{f.name: getattr(arguments, f.name) for f in fields(EvalConfig)})
    env = read_yaml_value(arguments.env) if arguments.env else None
    dataset = arguments.dataset_name

    from trl_ext.evaluation.run import evaluate

    model, folder = arguments.model_name_or_path, arguments.output_dir
    return evaluate(model, dataset, config, env=env, reward=arguments.reward, output_dir=folder)


def _parse(argv: list[str]) -> Namespace:
    parser = Parser(EvalConfig, "eval", "Measure pass@k, avg@n and majority vote.")
    parser.add_argument("--model_name_or_path", help="A Hub name or a folder, of a model or an adapter.")
    parser.add_argument("--dataset_name", nargs="+", action="extend", help="Benchmarks, Hub names or files.")
    parser.add_argument("--env", help="An environment, as a recipe names it.")
    parser.add_argument("--reward", help="A reward's name or import path; by default the one that suits the dataset.")
    parser.add_argument("--output_dir", help="Keeps samples and results. A further run adds only what is missing.")
    parser.add_argument("--compare", nargs="+", default=[], metavar="FOLDER", help="A baseline's results; or two.")

    arguments = parser.parse_args(argv)
    given = [name for name, value in vars(arguments).items() if value != parser.get_default(name)]
    if len(arguments.compare) > 1:
        if len(arguments.compare) > 2 or {*given} - {"compare", "output_dir"}:
            raise InputError("`--compare` takes two folders alone, or one beside a model to evaluate.")
        return arguments
    for name in ("model_name_or_path", "output_dir"):
        if not getattr(arguments, name):
            raise InputError(f"`--{name}` is not set. For every setting, run: trl-ext eval --help")
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("`trl-ext eval` runs as one process. For several GPUs, set `--vllm_tensor_parallel_size`.")
    return arguments
