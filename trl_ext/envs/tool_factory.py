"""Tool use as a recipe names it."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

from trl_ext.envs.guided_tool_env import GuidedToolEnv
from trl_ext.envs.imports import is_import_path, require_known, resolve
from trl_ext.envs.protocol import Env
from trl_ext.envs.tool_env import GRADERS, Tool, ToolEnv
from trl_ext.errors import InputError
from trl_ext.rewards import REWARDS
from trl_ext.signatures import signature
from trl_ext.tools import PythonTool, cached
from trl_ext.tools.crates import CRATES, crate_passages


def tool_env_factory(keywords: dict[str, Any]) -> Callable[[], Env]:
    """The tools are built once, and all episodes share them."""
    require_known("tools", keywords, [*signature(ToolEnv).parameters, "search", "python", "guide"])
    functions = keywords.pop("tools", {})
    if not isinstance(functions, Mapping):
        raise InputError(f"`tools` is {functions!r}, but must map tag names to import paths.")
    tools: dict[str, Tool] = {name: resolve(path) for name, path in functions.items()}
    if twice := tools.keys() & keywords.keys() & {"search", "python"}:
        raise InputError(f"The tool `{twice.pop()}` is given twice, once under `tools`. Keep one.")
    if search := keywords.pop("search", None):
        tools["search"] = _search(search)
    if (python := keywords.pop("python", False)) is not False:
        tools["python"] = _built(PythonTool, "python", {} if python is True else python)
    if not tools:
        raise InputError("The environment `tools` needs at least one of `search`, `python: true` and `tools`.")
    if ":" in str(keywords.get("grader")):
        keywords["grader"] = resolve(keywords["grader"])
        if keywords["grader"] in REWARDS.values() or not isinstance(keywords["grader"]("1", ["1"]), Real):
            raise InputError(
                "`grader` must take an answer and a list of references, and return one number. "
                f"Ours go by name: {', '.join(GRADERS)}."
            )
    make = partial(GuidedToolEnv if "guide" in keywords else ToolEnv, tools, **keywords)
    make()  # refuses bad values now, before a model loads
    return make


def _search(spec: Any) -> Tool:
    from trl_ext.tools import BM25Search, DenseSearch, SearchServer  # games need no torch

    if isinstance(spec, str) and is_import_path(spec):
        return cached(resolve(spec))
    if isinstance(spec, str):
        spec = {"url" if spec.startswith(("http://", "https://")) else "corpus": spec}
    if isinstance(spec, Mapping) and spec.get("corpus") == CRATES:
        spec = {**spec, "corpus": crate_passages()}
    keys = spec if isinstance(spec, Mapping) else ()
    return _built(SearchServer if "url" in keys else DenseSearch if "encoder" in keys else BM25Search, "search", spec)


def _built(kind: Any, name: str, settings: Any) -> Tool:
    if not isinstance(settings, Mapping):
        raise InputError(f"`{name}` is {settings!r}, but takes a mapping of: {', '.join(signature(kind).parameters)}.")
    require_known(name, settings, signature(kind).parameters)
    try:
        signature(kind).bind(**settings)
    except TypeError as error:
        raise InputError(f"`{name}` is {error}.") from None
    return kind(**settings)
