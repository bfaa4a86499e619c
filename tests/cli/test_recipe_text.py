"""A recipe's text arrives as typed or is refused, and a recipe past a limit is refused."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_ext import InputError
from trl_ext.cli import main
from trl_ext.cli.recipe_file import read_recipe, read_yaml_value
from trl_ext.cli.settings import parse_settings

MINIMAL = "model_name_or_path: ./no/such/model\ndataset_name: word_problems\n"


def settings_of(lines):
    Path("r.yaml").write_text(MINIMAL + lines, encoding="utf-8")
    return parse_settings(read_recipe("r.yaml"), [])


@pytest.mark.parametrize(
    "line",
    [
        *(f'system_prompt: "Use {tex}."' for tex in (r"\boxed{}", r"\frac12", r"\times", r"a \neq b", r"\sqrt2")),
        "system_prompt: Answer after ####.",
        "system_prompt: Use ####",
        "system_prompt: #### marks the answer",
        "system_prompt: End with Answer: and a number",
        "system_prompt: *Think* first",
        "system_prompt: {answer}",
        "run_name: run number #2",
        "model_revision: 0123456",
        "run_name: 1.10",
        r'env: {name: bandit, system: "Use \boxed{}"}',
    ],
)
def test_text_that_yaml_would_change_is_refused_with_how_to_quote_it(line):
    with pytest.raises(InputError, match="put it in single quotes"):
        settings_of(line)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"'Answer in \boxed{} after ####.'  # a comment", r"Answer in \boxed{} after ####."),
        (r"Answer in \boxed{}, as C# does.", r"Answer in \boxed{}, as C# does."),
        (r'"One line,\nand \"another\" \\boxed{} \u00e9"', 'One line,\nand "another" \\boxed{} é'),
        ("|\n  \\boxed{} ####\n  # kept\n# a comment", "\\boxed{} ####\n# kept\n"),
        ("Be brief.\n# a comment", "Be brief."),
        ("null  # a comment", None),
        (r'"Be brief,\x0ae.g.\x09so"', "Be brief,\ne.g.\tso"),
        ("A prompt\ngeneration_kwargs:  # a comment\n  top_k: 3", "A prompt"),
    ],
)
def test_text_arrives_as_typed(written, meant):
    settings = settings_of(f"max_steps: 3 #was 20\noutput_dir: out  # here\nsystem_prompt: {written}")
    assert (settings.data.system_prompt, settings.training.max_steps) == (meant, 3)


@given(st.text(alphabet="\\\"'#: \tbnte{}é", max_size=12))
def test_the_advised_quoting_keeps_any_text(text):
    assert read_yaml_value("{system: '" + text.replace("'", "''") + "'}") == {"system": text}


def test_an_environments_text_survives_being_passed_on():
    env = settings_of("env:\n  name: bandit\n  system: |\n    \\boxed\tthis,\n    e.g. so").data.env
    assert read_yaml_value(env) == json.loads(env) == {"name": "bandit", "system": "\\boxed\tthis,\ne.g. so"}


def test_aliases_work():
    settings = settings_of("generation_kwargs: &a {top_k: 3}\nchat_template_kwargs: {<<: *a, also: *a}")
    assert settings.training.chat_template_kwargs == {"top_k": 3, "also": {"top_k": 3}}


def aliased(first, levels, copies):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * copies)}]" for n in range(levels)]
    return "\n".join([f"a0: &a0 {first}", *lines])


PAST_A_LIMIT = {
    "aliases": (aliased("x", 9, 9), "10,000 values"),
    "aliased text": (aliased("x" * 2000, 3, 9), "1,000,000 characters"),
    "aliased depth": (aliased("x", 70, 1), "more than 32 deep"),
    "itself": ("env: &a [*a]", "names no earlier value"),
    "70 deep": ("env: " + "[" * 70 + "]" * 70, "more than 32 deep"),
    "5,000 deep": ("env:\n" + "- " * 5000, "more than 32 deep"),
    "many values": ("env: [" + "1," * 400_000 + "]", "10,000 values"),
    "huge": ("#" * 1_000_001, "over 1,000,000 bytes"),
    "no such date": ("run_name: 2024-13-01", "single quotes"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_recipe_past_a_limit_is_refused_by_name(case):
    text, message = PAST_A_LIMIT[case]
    Path("r.yaml").write_text(MINIMAL + text)
    with pytest.raises(SystemExit, match=message):
        main(["train", "r.yaml"])


@pytest.mark.parametrize("lines", ["hub_token: canary\nhub_token: canary", "hub_token: canary: x"])
def test_an_error_quotes_no_value(lines):
    with pytest.raises(InputError, match="line") as stop:
        settings_of(lines)
    assert "canary" not in str(stop.value)


def test_every_command_spells_flags_alike():
    for command in (["eval"], ["reppo", "--output_dir", "out"], ["bandit"], ["train", "quickstart"]):
        with pytest.raises(SystemExit, match="setting --seed: invalid int value: 'x'"):
            main([*command, "--seed", "x"])
    for command in (["eval"], ["train", "quickstart"]):
        with pytest.raises(SystemExit, match="setting --use_cpu: 'perhaps' must be true or false"):
            main([*command, "--use-cpu", "perhaps"])
