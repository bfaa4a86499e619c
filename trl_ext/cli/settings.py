"""Turns a recipe and its overrides into config objects."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

import trl

from trl_ext.cli.hardware import hardware_defaults
from trl_ext.cli.parser import Parser, field_name
from trl_ext.cli.recipe_file import read_yaml_value
from trl_ext.cli.yaml_text import QUOTING, dump_json
from trl_ext.collect.episode_config import EpisodeConfig
from trl_ext.data.config import DataConfig
from trl_ext.errors import InputError, suggest
from trl_ext.fields import setting
from trl_ext.methods.dynamic_sampling import DynamicSampling
from trl_ext.models.loading import SavedModel
from trl_ext.plugin import Plugin
from trl_ext.presets import CONFIG_BY_METHOD, config_class_for

logger = logging.getLogger("trl_ext")

_MODEL_SWITCHES = {"use_peft": ("lora_", "use_rslora", "use_dora"), "load_in_4bit": ("bnb_4bit_", "use_bnb_")}


@dataclass
class EngineConfig:
    max_tokens_per_pass: int | None = setting(None, "The most tokens in one forward pass.")
    chat_template_path: str | None = setting(None, "A Jinja file, as for a base model that has no chat template.")
    reward_funcs: list[str] | None = setting(None, "Names or import paths; by default the grader that suits the data.")
    pass_reward: str | None = setting(None, "Which of them decides, for pass@k, whether a sample is correct.")
    pass_threshold: float = setting(1.0, "The reward from which it is.")
    dynamic_sampling: bool = setting(False, "Drop groups with equal rewards, and refill the batch.")
    max_batches: int = setting(DynamicSampling.max_batches, "The most batches that it samples to fill one.")
    revisit_probability: float = setting(1.0, "Below 1, it skips problems whose groups have had equal rewards.")
    overwrite_output_dir: bool = setting(False, "Let a new run replace an earlier one's model.")
    resume_with_changes: bool = setting(False, "Resume with another base model, dataset, reward or optimizer.")

    def plugins(self) -> list[Plugin]:
        plugin = DynamicSampling(self.max_batches, self.revisit_probability)
        if not self.dynamic_sampling and plugin != DynamicSampling():
            raise InputError("`max_batches` and `revisit_probability` need `dynamic_sampling: true`.")
        return [plugin] if self.dynamic_sampling else []


@dataclass(frozen=True)
class Settings:
    data: DataConfig
    engine: EngineConfig
    model: Any
    training: Any
    episodes: EpisodeConfig = field(default_factory=EpisodeConfig)
    """For a method whose config lacks these fields."""


def saved_model(settings: Settings) -> SavedModel:
    model, args = settings.model, settings.training
    options = {"revision": model.model_revision, "trust_remote_code": args.trust_remote_code}
    return SavedModel(model.model_name_or_path, **options | (args.model_init_kwargs or {}))


def parse_settings(recipe: Mapping[str, Any], overrides: Sequence[str]) -> Settings:
    method_parser = Parser((), "train RECIPE", add_help=False)
    method_parser.add_argument("--method", nargs="+", default=recipe.get("method", "grpo"))
    chosen, flags = method_parser.parse_known_args(overrides)
    methods = chosen.method if isinstance(chosen.method, list) and chosen.method else [chosen.method]

    classes: tuple[Any, ...] = (DataConfig, EngineConfig, trl.ModelConfig, config_class_for(methods))
    classes += () if issubclass(classes[-1], EpisodeConfig) else (EpisodeConfig,)
    parser = Parser(classes, "train RECIPE")
    hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
    types = {f.name: hints[f.name] for cls in classes for f in fields(cls) if f.init}
    parser.set_defaults(dtype=None, eval_on_start=None)  # left to `hardware_defaults`, and to the run
    recipe_flags = []
    for name, value in recipe.items():
        if name == "method":
            continue
        if name not in types:
            _refuse_unknown(str(name), types)
        recipe_flags += _as_flags(parser, name, value, types[name])

    values, unknown = parser.parse_known_args([*recipe_flags, *flags])
    if unknown:
        _refuse_unknown(field_name(unknown[0]), types)
    chosen_values = vars(values)
    for name in ("model_name_or_path", "env" if chosen_values["env"] else "dataset_name"):
        if not chosen_values[name]:
            raise InputError(f"`{name}` is not set. Add it to the recipe, or pass `--{name}`.")
    for name, value in chosen_values.items():
        if isinstance(value, str) and value.startswith("{") and dict in _kinds(types[name]):
            chosen_values[name] = json.dumps(read_yaml_value(value), default=str)  # transformers reads only JSON
    _warn_of_idle_settings(chosen_values)
    chosen_values |= hardware_defaults(chosen_values)
    if chosen_values["load_best_model_at_end"] and not chosen_values["metric_for_best_model"]:
        chosen_values["metric_for_best_model"] = "reward"
    # Its new name, `activation_checkpointing`, is missing from the older transformers that we support.
    warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated")
    try:
        return Settings(*(cls(**{f.name: chosen_values[f.name] for f in fields(cls) if f.init}) for cls in classes))
    except ValueError as error:
        raise InputError(str(error)) from error


def _as_flags(parser: Parser, name: str, value: Any, hint: Any) -> list[str]:
    """Numbers and words go through the parser as flags do, which checks their types. The rest become its defaults."""
    if name == "resume_from_checkpoint" and isinstance(value, bool):
        value = str(value)
    if name == "reward_funcs" and isinstance(value, list) and not all(isinstance(each, str) for each in value):
        raise InputError(f"`reward_funcs` is {value!r:.80}, but must list names, such as `[math, my_module:reward]`.")
    if name in ("env", "eval_env") and isinstance(value, dict | list):
        value = dump_json(value)
    if isinstance(value, int | float | dict | list) and {*_kinds(hint)} <= {str, NoneType}:  # `007` is read as 7
        raise InputError(f"`{name}` takes text, but YAML reads it as `{type(value).__name__}`. {QUOTING}")
    if not isinstance(value, NoneType | bool | dict | list):
        return [f"--{name}={value}"]
    if type(value) not in _kinds(hint):
        expected = hint.__name__ if isinstance(hint, type) else hint
        raise InputError(f"`{name}` cannot be {value!r:.80}: its type is {expected}.")
    parser.set_defaults(**{name: value})
    return []


def _kinds(hint: Any) -> list[Any]:
    options = get_args(hint) if isinstance(hint, UnionType) else [hint]
    return [get_origin(option) or option for option in options]


def _warn_of_idle_settings(values: Mapping[str, Any]) -> None:
    """Not refused, so that a flag can turn off what a recipe sets up."""
    for switch, prefixes in _MODEL_SWITCHES.items():
        for each in fields(trl.ModelConfig):
            if each.name.startswith(prefixes) and not values[switch] and values[each.name] != each.default:
                logger.warning(f"`{each.name}` has no effect without `{switch}: true`.")


def _refuse_unknown(name: str, known: Mapping[str, Any]) -> NoReturn:
    for method, config in CONFIG_BY_METHOD.items():
        if name in {f.name for f in fields(config)}:
            raise InputError(f"`{name}` is a setting of `method: {method}`. Add that method, or remove the setting.")
    raise InputError(f"Unknown setting `{name}`.{suggest(name, [*known, 'method']) or ' Remove it.'}")
