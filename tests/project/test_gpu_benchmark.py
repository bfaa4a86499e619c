"""The GPU benchmark at its small size. Nothing here depends on how fast a trainer is."""

import dataclasses
import gc
import importlib
import json
import re
import time
import weakref
from pathlib import Path

import pytest
import torch
from paths import ROOT

from trl_ext.models.packing import Pack

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def runs(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    module = importlib.import_module("gpu_runs")
    one_case = dataclasses.replace(module.SIZES["tiny"], update_lengths=[(4, 8)], generation_lengths=[(4, 8)])
    monkeypatch.setitem(module.SIZES, "tiny", one_case)
    return module


@pytest.fixture
def gpu(runs):
    return importlib.import_module("gpu")


def run(gpu, *options):
    status = gpu.main(["--size", "tiny", "--json", "results.json", *options])
    return status, json.loads(Path("results.json").read_text(encoding="utf-8"))


def test_every_part_passes_on_our_own_sampling_and_packing(gpu, runs, monkeypatch, caplog):
    weights, make_model = [], runs.Bench.make_model

    def noting(*args):
        gc.collect()
        assert not any(weight() is not None for weight in weights), "an earlier run has kept its model in memory"
        model = make_model(*args)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(runs.Bench, "make_model", noting)
    status, report = run(gpu)
    assert status == 0
    assert not re.search("padded path|not the fast decoder|rollout_func", caplog.text)
    fp32, autocast, bf16_weights, *timings = report["results"]
    assert fp32["trl-ext"]["error"] < 1e-5
    for bf16 in (autocast, bf16_weights):
        assert 1e-4 < bf16["trl-ext"]["error"] < 2 * bf16["stock"]["error"] < 0.05
    assert [result["part"] for result in timings] == ["update", "update", "generation"]
    assert all("seconds" in result[side] for result in timings for side in ("stock", "trl-ext"))


def test_wrong_attention_fails_every_gradient_check(gpu, monkeypatch):
    attend = Pack.attend
    monkeypatch.setattr(Pack, "attend", lambda self, call: attend(self, dataclasses.replace(call, window=None)))
    status, report = run(gpu, "--parts", "gradient")
    assert status == 1
    assert len(report["failed"]) == 3
    assert all(result["trl-ext"]["error"] > result["limit"] for result in report["results"])


@pytest.mark.parametrize(
    ("side", "error", "expected_status", "missing"),
    [
        ("stock", torch.OutOfMemoryError("CUDA out of memory."), 0, "out of memory"),
        ("trl-ext", torch.OutOfMemoryError("CUDA out of memory."), 1, "out of memory"),
        ("stock", ValueError(), 1, "raised ValueError"),
    ],
)
def test_an_error_is_a_result(gpu, runs, monkeypatch, side, error, expected_status, missing):
    class Failing(runs.TRAINERS[side]):
        def training_step(self, *args):
            raise error

    monkeypatch.setitem(runs.TRAINERS, side, Failing)
    status, report = run(gpu, "--parts", "generation")
    (result,) = report["results"]
    assert (status, result[side]) == (expected_status, {"missing": missing})
    assert "seconds" in result["trl-ext" if side == "stock" else "stock"]


def test_the_deadline_stops_a_run_and_names_the_rest(gpu, runs, monkeypatch, capsys):
    monkeypatch.setattr(runs.Bench, "train", lambda *args, **options: time.sleep(30))
    report = gpu.Report(1, None)
    assert report.attempt(runs.Bench.train) == {"missing": gpu.CUT_SHORT}
    assert report.attempt(runs.Bench.train) == {"missing": gpu.SKIPPED}

    status, report = run(gpu, "--deadline", "0")
    assert status == 1
    assert report["failed"] == ["gradient, fp32", "gradient, bf16 autocast", "gradient, bf16 weights"]
    assert report["unfinished"] == [f"{result['part']}, {result['case']}" for result in report["results"]]
    assert "generation, 4 + 8 tokens" in capsys.readouterr().out.split("Unfinished:")[1]


def test_the_full_size(runs):
    size = runs.SIZES["full"]
    bench = runs.Bench(dataclasses.replace(size, device="cpu"))
    assert 1e9 < bench.describe()["parameters"] < 2e9
    assert bench.tokenizer.eos_token_id == size.model["vocab_size"]
    assert max(map(sum, size.update_lengths)) == max(map(sum, size.generation_lengths)) == 8000
    assert size.gradient_lengths[0] + max(size.gradient_lengths[1]) == 8000
