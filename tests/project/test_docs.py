"""The manual is true: its programs run, with tiny models in place of the real ones, and its links and defaults hold."""

import doctest
import json
import re
import shlex
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from statistics import median

import pytest
import trl
from paths import ROOT
from published_datasets import publish
from small_envs import digit_steps, skip_without_isolation
from solvers import solve_sokoban
from tiny_models import TEXT

from trl_ext import (
    EIConfig,
    EpisodeConfig,
    EvalConfig,
    RAPOConfig,
    RePOConfig,
    RLPlusConfig,
    StarPOConfig,
)
from trl_ext.cli import main
from trl_ext.cli.recipe_file import read_recipe
from trl_ext.cli.settings import EngineConfig, parse_settings
from trl_ext.control.bandits import BanditConfig
from trl_ext.data.config import DataConfig
from trl_ext.envs.factory import GAMES
from trl_ext.methods.rapo.buffer import StepBuffer
from trl_ext.models.support import PACKABLE_MODEL_TYPES

PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES = {path.stem: path.read_text(encoding="utf-8") for path in PATHS}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return "\n".join(code for kind, code in FENCED.findall(PAGES[page]) if kind == language)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def test_no_block_is_of_a_kind_that_escapes_these_tests():
    kinds = {kind for text in PAGES.values() for kind, _ in FENCED.findall(text)}
    assert kinds <= {"python", "pycon", "sh", "yaml", "mermaid", "text"}


@pytest.fixture
def _readers_files(data_cache):
    """What the examples take the reader to have."""
    Path("sums.csv").write_text("task,gold,level\n" + "".join(f"{n} + 1?,{n + 1},easy\n" for n in range(200)))
    steps = "<think>I should look it up.</think><search>capital of France</search><result>Paris is the capital of "
    steps += "France.</result><think>That settles it.</think><answer>Paris</answer>"
    row = {"question": "What is the capital of France?", "trajectory": steps, "reward": 1}
    Path("teacher.jsonl").write_text(json.dumps(row))
    for run in ("a", "b"):
        Path("runs", run).mkdir(parents=True)
        Path("runs", run, "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 1, "reward": 0.5}]}))
    for benchmark in ("gsm8k", "math500"):
        publish(benchmark)


def shrunk(code, tiny):
    for pattern, replacement in {
        '"HuggingFaceTB/SmolLM2-135M-Instruct"': lambda _: repr(tiny(alphabet=TEXT)),
        '"sentence-transformers/all-MiniLM-L6-v2"': lambda _: repr(StepBuffer(digit_steps()).encoder),
        r"max_completion_length=\d+": "max_completion_length=60",  # a token is a character here
        r"max_steps=\d+": "max_steps=2",
        r"eval_size=\d+": "eval_size=2",
        r"total_steps=[\d_]+": "total_steps=2048, eval_episodes=2",
    }.items():
        code = re.sub(pattern, replacement, code)
    return code


# What must be true after a page's program, where that is not a trained `trainer`.
OUTCOMES = {
    "control": lambda results, action, **_: results["log_history"][-1]["eval_return"] >= 8 and action in (0, 1),
    "evaluation": lambda hot, **_: hot["pass@4"].high > 0 and Path("evals/hot/results.json").exists(),
    "plots": lambda **_: Path("paper/learning.pdf").exists() and Path("reward.pdf").exists(),
}


@pytest.mark.usefixtures("_readers_files")
@pytest.mark.parametrize("page", pages_with("python"))
def test_programs_run(tiny, page):
    scope = {}
    exec(shrunk(blocks(page, "python"), tiny), scope)
    assert OUTCOMES[page](**scope) if page in OUTCOMES else scope["trainer"].state.global_step == 2


@pytest.mark.usefixtures("_readers_files")
@pytest.mark.parametrize("page", pages_with("pycon"))
def test_sessions_show_real_output(tiny, page):
    if page == "python-tool":
        skip_without_isolation()
    session = doctest.DocTestParser().get_doctest(shrunk(blocks(page, "pycon"), tiny), {}, page, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(session)
    assert attempted > 0 == failed


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_fields_parse_in_a_recipe(page):
    Path("fields.yaml").write_text(blocks(page, "yaml"))
    recipe = read_recipe("fields.yaml")
    settings = parse_settings(recipe, ["--model_name_or_path", "model", "--dataset_name", "data"])
    parsed = vars(settings.training) | {"env": json.loads(settings.data.env or "null")}
    assert {name: parsed[name] for name in recipe} == recipe


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_name_real_files_and_flags(page, capsys):
    script = blocks(page, "sh").replace("\\\n", "")
    assert [
        name for name in re.findall(r"\b(?:benchmarks|recipes|tests)/\S+", script) if not (ROOT / name).exists()
    ] == []
    for line in re.findall(r"(?:^|&& )trl-ext (.*)", script, re.MULTILINE):
        command, *words = shlex.split(re.sub(" recipes/", f" {shlex.quote(str(ROOT))}/recipes/", line), comments=True)
        if command == "train":
            parse_settings(read_recipe(words[0]), [word for word in words[1:] if word != "--help"])
        elif "--teacher" not in words:  # whose further flags are its recipe's
            with suppress(SystemExit):
                main([command, "--help"])
            assert {word for word in words if word.startswith("--")} <= {*re.findall(r"--\w+", capsys.readouterr().out)}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for path in [*PATHS, *ROOT.glob("notebooks/*.ipynb")]:
        for link in re.findall(r"\]\((?!https?:)([\w./#-]+)\)", FENCED.sub("", path.read_text(encoding="utf-8"))):
            name, _, anchor = link.partition("#")
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((path.name, link))
    assert broken == []


def tabled_defaults(page):
    """The cell under "Default" for each name in the cells before it."""
    found = {}
    for table in re.findall(r"(?:^\|.*\n)+", PAGES[page], re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if "Default" in header:
            at = header.index("Default")
            found |= {name: row[at] for row in rows for name in re.findall(r"`(\w+)`", " ".join(row[:at]))}
    return found


def states(text, value):
    if isinstance(value, bool):
        return str(value).lower() in text.lower() or (not value and text == "off")
    if isinstance(value, int | float):
        return value in [float(number.replace(",", "")) for number in re.findall(r"\d(?:,\d|[\d.e-])*|inf", text)]
    return all(word in text for word in ([value] if isinstance(value, str) else value))


@pytest.mark.parametrize(
    ("config", "pages"),
    [
        (RLPlusConfig, ["rl-plus"]),
        (RePOConfig, ["repo"]),
        (EIConfig, ["ei"]),
        (StarPOConfig, ["starpo", "episodes"]),
        (RAPOConfig, ["rapo", "episodes"]),
        (EpisodeConfig, ["episodes"]),
        (EvalConfig, ["episodes", "evaluation"]),
        (EngineConfig, ["evaluation", "dynamic-sampling", "recipes"]),
        (DataConfig, ["recipes", "data"]),
        (BanditConfig, ["bandits"]),
    ],
)
def test_each_setting_is_documented_with_its_default(config, pages):
    stock = {field.name: field.default for field in fields(trl.GRPOConfig) if issubclass(config, trl.GRPOConfig)}
    own = {field.name: field.default for field in fields(config) if field.default != stock.get(field.name, ...)}
    text, wrong = "".join(PAGES[page] for page in pages), []
    for name, default in own.items():
        stated = [tabled_defaults(page).get(name, "") for page in pages] + re.findall(rf"`{name}=([^`]+)`", text)
        if f"`{name}" not in text or not (default is None or any(states(cell, default) for cell in stated)):
            wrong.append((name, default))
    assert wrong == []


def test_the_example_method_is_short():
    assert len(blocks("plugins", "python").splitlines()) < 40


def test_the_listed_architectures_are_the_packed_ones():
    listed = PAGES["trainer"].split("Packed architectures")[1].split("##")[0]
    assert tuple(re.findall(r"`(\w+)`", listed)) == PACKABLE_MODEL_TYPES


def test_every_game_is_listed():
    assert [name for name in GAMES if f"`{name}`" not in PAGES["games"]] == []


@pytest.mark.parametrize("name", ["sokoban", "sokoban_new_vocabulary", "sokoban_large"])
def test_the_table_of_sokoban_levels(name):
    usual_symbols = str.maketrans("W.GBCA@", "#_O√XPS")
    grids = [GAMES[name]().reset(seed=seed)[0].translate(usual_symbols) for seed in range(300)]
    lengths = [len(solve_sokoban(grid)) for grid in grids]
    assert f"| `{name}` | {len(set(grids))} | {median(lengths):g} | {sum(n > 10 for n in lengths)} |" in PAGES["games"]


def test_the_readmes_commands_run(tiny):
    shortened = {
        "train": f"--model_name_or_path {tiny(alphabet=TEXT)} --max_steps 1 --max_completion_length 56 --eval_size 4",
        "eval": "--eval_size 2 --max_completion_length 4",
    }
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    blocks = "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"(?:^|&& )trl-ext (.*)", blocks, re.MULTILINE)]
    main(["recipes", "--output_dir", "recipes"])
    for words in commands:
        main([*words, *shortened.get(words[0], "").split()])
    assert Path("runs/quickstart/model.safetensors").exists()
