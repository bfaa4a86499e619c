"""`evaluate`."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm.auto import tqdm

from trl_ext.collect.seeds import drawn_seed
from trl_ext.envs.factory import env_factory, require_factory
from trl_ext.envs.protocol import Env
from trl_ext.errors import InputError, printable, suggest
from trl_ext.evaluation.backends import Backend
from trl_ext.evaluation.config import EvalConfig
from trl_ext.evaluation.evaluated_model import EvaluatedModel
from trl_ext.evaluation.folder import RESULTS, Record, SampleFile, claimed, file_for
from trl_ext.evaluation.identity import identity
from trl_ext.evaluation.problems import ProblemSet, problem_sets
from trl_ext.evaluation.records import Recorder
from trl_ext.evaluation.results import Evaluation
from trl_ext.evaluation.summary import summarise


def evaluate(
    model: Any,
    dataset: Any = None,
    config: EvalConfig | None = None,
    *,
    env: Callable[[], Env] | str | dict[str, Any] | list[Any] | None = None,
    reward: Callable[..., Any] | str | None = None,
    tokenizer: Any = None,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Samples each distinct problem `num_samples` times, and gives pass@k, avg@n and majority vote with intervals.

    Args:
        model: A Hub name or a folder, of a model or an adapter; or a loaded model.
        dataset: A benchmark's name, a Hub name, a file or a `Dataset`; or a list of them, or a mapping from names.
        config: The settings. Its fields can also be given as keywords.
        env: A function that returns a fresh environment, or one as a recipe names it. `dataset` is then optional.
        reward: A reward function or its name. By default, the one that suits each dataset.
        tokenizer: In place of the model's own.
        output_dir: Keeps every sample and the results. Called again with it, `evaluate` draws or grades only the
            samples that have no score.
    """
    known = [f.name for f in fields(EvalConfig)]
    for name in settings.keys() - known:
        raise InputError(f"Unknown setting `{name}`.{suggest(name, known)}")
    config = replace(config or EvalConfig(), **settings)
    factory = env_factory(env) if isinstance(env, str | dict | list) else env
    require_factory("env", factory)
    sets = problem_sets(dataset, reward, factory, config)
    policy = EvaluatedModel(model, tokenizer, config)
    graders = {each.name: identity(each.reward or env) for each in sets}
    fixed = {"weights": policy.fingerprint(), "model_settings": policy.settings_digest(), **config.of_samples()}

    with ExitStack() as stack:
        backend = stack.enter_context(Backend(policy))
        recorders = [Recorder(policy, each, factory, backend.context_length) for each in sets]
        folder = Path(output_dir or stack.enter_context(TemporaryDirectory())).expanduser()
        stack.enter_context(claimed(folder, fixed, graders))
        saved = Evaluation(policy.name, fixed, {})
        with suppress(InputError):  # results of other datasets stay; missing ones can be had from their samples
            earlier = Evaluation.load(folder)
            if all(earlier.settings.get(name, value) == value for name, value in fixed.items()):
                saved.datasets = earlier.datasets
        for problems, recorder in zip(sets, recorders, strict=True):
            samples = SampleFile(file_for(folder, "samples", problems.name))
            _score_missing(problems, samples, recorder, backend, config)
            saved.datasets[problems.name] = summarise(problems, samples, config, graders[problems.name], folder)
            saved.save(folder / RESULTS)
    return replace(saved, datasets={name: saved.datasets[name] for name in graders})


def _score_missing(
    problems: ProblemSet, samples: SampleFile, recorder: Recorder, backend: Backend, config: EvalConfig
) -> None:
    n, total = config.num_samples, len(problems.places) * config.num_samples
    missing = [(key, sample) for key in problems.places for sample in range(n) if not samples.is_scored(key, sample)]
    done = total - len(missing)
    with tqdm(desc=printable(problems.name), total=total, initial=done, disable=config.disable_tqdm) as bar:
        for batch in batched(missing, backend.batch_size, strict=False):
            unscored = list(samples.read(batch))
            kept = {(each.problem, each.sample): each for each in unscored if each.token_ids}
            if wanted := [each for each in batch if each not in kept]:
                # No two calls share random numbers, or a sample drawn again could be a copy of one that was kept.
                with backend.seeded(drawn_seed(f"samples {wanted if unscored else wanted[0]}", config.seed)) as sampler:
                    kept.update(zip(wanted, recorder.sample(sampler, wanted), strict=True))
            records: Sequence[Record] = [kept[each] for each in batch]
            try:
                records = recorder.scored(records)
            except Exception as error:
                error.add_note("With an `output_dir`, the samples are kept, and the next run grades them.")
                raise
            finally:
                samples.add(records)
            bar.update(len(batch))
    samples.drop_replaced_lines()
