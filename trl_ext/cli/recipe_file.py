"""Finds and reads a recipe."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, ScalarEvent

from trl_ext.errors import InputError

MAX_RECIPE_BYTES = 1_000_000
_FLAG_WORDS = ("yes", "no", "on", "off")
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout keeps them beside it.
_FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def packaged_files() -> dict[str, Path]:
    """The recipes and the files that launch them, by their paths inside `recipes/`."""
    paths = (path for path in sorted(_FOLDER.rglob("*")) if path.suffix in (".yaml", ".py", ".sh"))
    return {path.relative_to(_FOLDER).as_posix(): path for path in paths}


def packaged_recipes() -> dict[str, Path]:
    return {
        name.removesuffix(".yaml"): path
        for name, path in packaged_files().items()
        if path.suffix == ".yaml" and not name.startswith("accelerate/")
    }


def read_recipe(name: str) -> dict[str, Any]:
    packaged = packaged_recipes()
    path = Path(name) if Path(name).is_file() else packaged.get(name)
    if path is None:
        raise InputError(f"There is no recipe {name}. Give a YAML file, or one of: {', '.join(sorted(packaged))}.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{name} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe.")
    try:
        recipe = _load(path.read_bytes(), checked_depth=1)
    except (YAMLError, OSError) as error:
        raise InputError(f"Cannot read the recipe {name}: {str(error).partition('To suppress')[0].strip()}") from error
    if not isinstance(recipe, dict):
        raise InputError(f"{name} must hold `field: value` lines.")
    return recipe


def read_yaml_value(text: str) -> Any:
    try:
        return _load(text, checked_depth=0)
    except YAMLError as error:
        raise InputError(
            f"Cannot read {text!r:.200}. Write it as in `{{key: value}}`: it must be JSON or YAML."
        ) from error


def _load(source: str | bytes, checked_depth: int) -> Any:
    """YAML 1.2: `1e-6` is a number, `no` is a word, and a repeated key is an error.

    Below `checked_depth` no field's type tells what `no` means, and whatever took the word for a flag would read true.
    """
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(source):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        is_bare = isinstance(event, ScalarEvent) and not event.style
        if is_bare and depth > checked_depth and event.value.lower() in _FLAG_WORDS:
            raise InputError(
                f"`{event.value}` in line {event.start_mark.line + 1} may be a flag or a word. Write true or false, or "
                "put it in quotes."
            )
    return YAML(typ="safe", pure=True).load(source)
