import gc
import os
import re
import signal
from contextlib import nullcontext
from functools import cache
from itertools import filterfalse
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and tests send it

pytest.register_assert_rewrite("against_stock", "formula", "same_replies")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# They start processes or kernels, or train for many steps.
NOT_QUICK = re.compile(
    r"test_(processes|resume.*|start_methods|cli|notebooks|studies|benchmarks|gpu_benchmark|control_games|episodes|rapo"
    r"|starpo|combinations|search.*|python_tool|strict_device|lora|rewards_limits|dynamic_sampling|step_buffer|hub)"
)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run every case of each grid, and the long kills")


def is_left_to_exhaustive_runs(item):
    """A grid keeps its diagonals, on which every value of each parameter is tried."""
    if item.get_closest_marker("grid"):
        axes = [(mark.args[0], list(mark.args[1])) for mark in item.iter_markers("parametrize")]
        return sum(values.index(item.callspec.params[name]) for name, values in axes) % min(len(v) for _, v in axes) > 0
    return item.get_closest_marker("exhaustive") is not None


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=list(filter(is_left_to_exhaustive_runs, items)))
        items[:] = filterfalse(is_left_to_exhaustive_runs, items)
    # The quick tier is the first case of each test, outside the slow files.
    for item in {(item.path, item.originalname): item for item in reversed(items)}.values():
        is_apart = item.get_closest_marker("slow") or item.get_closest_marker("vllm")
        if not is_apart and not NOT_QUICK.fullmatch(item.path.stem):
            item.add_marker("quick")


def pytest_collection_finish():
    gc.freeze()  # each `train()` collects garbage, which would scan every library again


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture)` is the folder of a small random model."""
    from tiny_models import save_model

    @cache
    def build(architecture="llama", **options):
        return save_model(tmp_path_factory.mktemp(architecture), architecture, **options)

    return build


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _environment_restored(request):
    """TRL and DeepSpeed set `RANK` and the like, and a later test's script would take itself for a distributed run."""
    keeps_process_group = request.node.get_closest_marker("vllm")
    with nullcontext() if keeps_process_group else mock.patch.dict(os.environ):
        yield


_SAMPLES = Path(os.environ["TRL_EXT_SAMPLE_DATA"]).resolve() if os.environ.get("TRL_EXT_SAMPLE_DATA") else None


@pytest.fixture
def samples():
    if _SAMPLES is None:
        pytest.skip("set TRL_EXT_SAMPLE_DATA to the folder of public sample files")
    return _SAMPLES


@pytest.fixture
def data_cache(tmp_path, monkeypatch):
    """An empty cache, so that the loader runs and leaves nothing behind."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
