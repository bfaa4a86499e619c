"""The notebooks run in a Jupyter kernel, with tiny models in place of the real ones."""

import json
from base64 import b64decode
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from paths import ROOT, SUPPORT
from stand_in_hub import REPO, TOKEN
from tiny_encoder import tiny_encoder  # noqa: F401
from tiny_models import TEXT

NOTEBOOKS = {path.stem: path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}

# The stand-in also refuses every other address, so no notebook can reach the network.
START = f"""
import contextlib, pathlib, sys
sys.path.insert(0, {str(SUPPORT)!r})
import stand_in_hub
stand_in_hub.guard = contextlib.ExitStack()
stand_in_hub.guard.enter_context(stand_in_hub.only_hub(pathlib.Path("hub")))
"""
END = "import stand_in_hub; stand_in_hub.guard.close()"


def code(source, id):
    return nbformat.v4.new_code_cell(source, id=id)


def with_parameters(name, values):
    """The notebook's cells under ids of their own, in a fresh namespace."""
    cells = [code("%reset -f", "reset")]
    for cell in nbformat.read(NOTEBOOKS[name], as_version=4).cells:
        cells.append(cell)
        if cell.id == "parameters":
            cells.append(
                code("\n".join(f"{k} = {v!r}" for k, v in values.items() if f"\n{k} =" in f"\n{cell.source}"), "tiny")
            )
        if cell.id == "publish":
            cells.append(
                code(f"assert not __import__('os').path.exists('hub'); trainer.args.hub_token = {TOKEN!r}", "login")
            )
            cells.append(code(cell.source.replace("REPO = None", f"REPO = {REPO!r}"), "asked"))
    for cell in cells:
        cell.id = f"{name}-{cell.id}"
    return cells


def logged(folder, metric):
    logs = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return [log[metric] for log in logs if metric in log]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_stored_valid_and_without_outputs(name):
    notebook = nbformat.read(NOTEBOOKS[name], as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_notebooks_run(tiny, tiny_encoder, monkeypatch):  # noqa: F811
    """In one kernel, since importing TRL takes longer than the training."""
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").resolve()))
    values = {"MODEL": tiny(alphabet=TEXT), "ENCODER": tiny_encoder, "STEPS": 2, "HELD_OUT": 4, "PROBLEMS": 4}
    values |= {"MAX_TOKENS": 60}  # a worked solution must fit, and a token is a character here
    cells = [code(START, "start"), *(c for name in NOTEBOOKS for c in with_parameters(name, values)), code(END, "end")]
    done = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=300, kernel_name="python3").execute()
    outputs = {cell.id: cell.outputs for cell in done.cells if cell.cell_type == "code"}

    def shown(cell, kind="text/plain"):
        return "".join(output.get("data", {"text/plain": output.get("text")}).get(kind, "") for output in outputs[cell])

    pictures = [cell for cell in outputs if cell.endswith(("-learning", "-pass-at-k", "-time", "-collapse"))]
    assert len(pictures) == 8
    assert all(b64decode(shown(cell, "image/png")).startswith(b"\x89PNG") for cell in pictures)
    for name in ("first_run", "compare_methods"):
        assert "4 problems with 4 samples each" in shown(f"{name}-evaluate")

    assert logged("runs/first_run/model", "traces/reward") == [1, 1]
    assert Path("hub/model.safetensors").read_bytes() == Path("runs/first_run/model/model.safetensors").read_bytes()
    assert "RL-PLUS" in Path("hub/README.md").read_text(encoding="utf-8")
    assert not list(Path("hub").rglob("*.jsonl"))  # the evaluations' samples

    assert not logged("runs/compare/grpo-seed1", "traces/reward")
    assert logged("runs/compare/combined-seed1", "replay/hit_rate") == [0, 1]

    assert "0.5, True" in shown("own_environment-by-hand")
    assert len(logged("runs/doors", "eval_episodes/success")) == 3
    assert "Wrong. Try again." in shown("own_environment-episodes")

    assert max(logged("runs/agent", "retrieval/rate")) > 0
    assert "<result>" in shown("tool_agent-episodes")
