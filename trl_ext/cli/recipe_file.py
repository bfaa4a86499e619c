"""Finds and reads a recipe."""

import json
from pathlib import Path
from typing import Any

from trl_ext.cli.yaml_text import MAX_SIZE, load_yaml
from trl_ext.errors import InputError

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
    if path.stat().st_size > MAX_SIZE:
        raise InputError(f"{name} is over {MAX_SIZE:,} bytes, too large for a recipe.")
    try:
        content = path.read_bytes()
        recipe = load_yaml(content.decode(json.detect_encoding(content)), checked_depth=1)
    except UnicodeError as error:
        raise InputError(f"Cannot read the recipe {name}: {error}. Save it as UTF-8.") from error
    except (InputError, OSError) as error:
        raise InputError(f"Cannot read the recipe {name}: {error}") from error
    if not isinstance(recipe, dict):
        raise InputError(f"{name} must hold `field: value` lines.")
    return recipe


def read_yaml_value(text: str) -> Any:
    try:
        return load_yaml(text, checked_depth=0)
    except InputError as error:
        raise InputError(
            f"Cannot read a setting's value: {error} Write it as in `{{key: value}}`: it must be JSON or YAML."
        ) from error
