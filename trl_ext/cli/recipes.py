"""`trl-ext recipes`."""

from argparse import ArgumentParser
from pathlib import Path

from trl_ext.cli.recipe_file import packaged_files, packaged_recipes, read_recipe
from trl_ext.errors import InputError, suggest


def main(argv: list[str]) -> None:
    description = "List the packaged recipes and launch files, or copy them out to edit."
    parser = ArgumentParser("trl-ext recipes", description=description, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help="as listed, or a folder such as `cpu` (default: all)")
    parser.add_argument("--output_dir", help="copy them into this folder")
    arguments = parser.parse_args(argv)
    files = _chosen(arguments.names)
    if arguments.output_dir is None:
        _list(files)
    else:
        _copy({Path(arguments.output_dir, name).expanduser(): path.read_bytes() for name, path in files.items()})


def _chosen(names: list[str]) -> dict[str, Path]:
    files = packaged_files()
    chosen: dict[str, Path] = {}
    for name in names:
        found = {
            file: path
            for file, path in files.items()
            if name.rstrip("/") in (file, file.removesuffix(".yaml"), file.partition("/")[0])
        }
        if not found:
            raise InputError(f"There is no packaged `{name}`.{suggest(name, files)} For a list, run: trl-ext recipes")
        chosen |= found
    return chosen or files


def _list(files: dict[str, Path]) -> None:
    for name, path in packaged_recipes().items():
        if path in files.values():
            recipe = read_recipe(str(path))
            method = recipe["method"] if isinstance(recipe["method"], str) else ", ".join(recipe["method"])
            print(f"{name:<28}{method:<20}{recipe['model_name_or_path']}")
    for name, path in files.items():
        if path not in packaged_recipes().values():
            print(f"{name:<48}for launching")
    print("\nTo train: trl-ext train NAME\nTo copy:  trl-ext recipes [NAME ...] --output_dir recipes")


def _copy(contents: dict[Path, bytes]) -> None:
    for target, content in contents.items():
        if target.exists() and target.read_bytes() != content:
            raise InputError(f"{target} exists and differs, so nothing was copied. Move it, or choose another folder.")
    for target, content in contents.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        print(target)
