"""The benchmarks of growth and of whole commands, in part, and what keeps start-up short. Nothing here is timed."""

import gc
import importlib
import re
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import pytest
from datasets import ClassLabel, Dataset
from tiny_models import TEMPLATE
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from trl_ext.drafts import drafted
from trl_ext.episodes.chat import ChatFormat
from trl_ext.importing import collector_paused
from trl_ext.streams import STREAMED_ROWS_READ, rows_of


@pytest.fixture
def benchmark(monkeypatch, samples):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setenv("TRL_EXT_SAMPLE_DATA", str(samples))
    return importlib.import_module


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_growth_runs_episodes_of_the_length_asked_for(benchmark, samples, tmp_path, data_cache):
    growth, jobs = benchmark("growth"), benchmark("tiny_jobs")
    inputs, size = jobs.Inputs(tmp_path, samples), jobs.Size(completion=12, group=2, turns=3, data=100)
    with growth.prepared("RAPO", inputs, size) as work:
        [log] = [log for log in work().state.log_history if "reward" in log]
    assert (log["episodes/turns"], log["tokens/generated"], log["rows/skipped"]) == (3, 4 * 3 * 3, 0.5)
    seconds, _ = growth.measure("Resuming", inputs, size)
    assert seconds > 0


def test_interfaces_prints_the_row_asked_for(benchmark, capsys):
    benchmark("interfaces").main(["--only", "Grading", "--sizes", "small"])
    [row] = capsys.readouterr().out.splitlines()[2:]
    assert re.fullmatch(r"\| Grading \| Python \| [\d.]+ s, \d+ MB \|", row)


def test_help_on_plots_loads_no_matplotlib():
    code = (
        "import sys, trl_ext.cli as c\ntry: c.main(['plot', '--help'])\nfinally: assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_the_collector_is_left_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "sees_collector.py").write_text("import gc; was_enabled = gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    gc.freeze()
    with collector_paused():
        module = importlib.import_module("sees_collector")
    assert (module.was_enabled, gc.isenabled(), gc.get_freeze_count() > 0) == (False, True, True)
    with pytest.raises(ImportError), collector_paused():
        importlib.import_module("sees_collector.part")
    assert gc.isenabled()


def test_stops_are_found_as_in_the_decoded_text():
    """With SentencePiece's decoding, which drops a leading space and joins bytes."""
    tokens = ["<eos>", "\u2581", "\u2581a", "</", "a>", "<0x0A>", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<eos>"))
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=TEMPLATE)
    chat = ChatFormat(tokenizer, partial(tokenizer.apply_chat_template, tokenize=False), [0])
    replies = [list(ids) for ids in product(range(len(tokens)), repeat=3)]
    for stops in (["</a>"], ["\n"], ["a "], ["\u00e9"], ["</a>", "\u00e9"]):
        expected = [ids for ids in replies if any(stop in tokenizer.decode(ids) for stop in stops)]
        assert expected
        assert [ids for ids in replies if chat.spells_any(ids, stops)] == expected


def test_rows_come_as_the_dataset_gives_them():
    rows = [{"prompt": [{"role": "user", "content": str(n)}], "label": n % 2, "note": None} for n in range(1100)]
    plain = Dataset.from_list(rows).cast_column("label", ClassLabel(names=["a", "b"]))
    some = plain.shuffle(seed=0).take(300)
    for dataset in (plain, some, some.with_format(columns=["label"]), some.with_transform(lambda b: {"x": b["label"]})):
        assert list(rows_of(dataset)) == list(dataset)
    assert list(rows_of(plain.to_iterable_dataset())) == rows[:STREAMED_ROWS_READ]


def test_an_interrupted_draft_leaves_the_file_as_it_was(tmp_path):
    file = tmp_path / "results.json"
    with drafted(file) as draft:
        draft.write_text("first")
    with pytest.raises(KeyboardInterrupt), drafted(file) as draft:  # noqa: PT012
        draft.write_text("sec")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"results.json": "first"}
