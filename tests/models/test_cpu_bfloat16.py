"""Each test says itself whether the CPU has bfloat16 kernels, so that both ways run on any machine."""

import pytest
import torch
from formula import token_logps
from harness import Row, fixed_rollouts, relative_error, train
from scripted import decode
from tiny_models import load_model

from trl_ext.models import cpu_bfloat16
from trl_ext.samplers import cpu_linear

PRECISIONS = {
    "autocast": {"bf16": True, "gradient_checkpointing": True},
    "weights": {"model_init_kwargs": {"dtype": "bfloat16"}},
}


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "softcapped"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_widened_products_are_as_close_to_float32_as_torchs_own(tiny, monkeypatch, architecture, precision):
    widened, widen, errors = [], cpu_bfloat16._widen, {}
    monkeypatch.setattr(cpu_bfloat16, "_widen", lambda value: widened.append(1) or widen(value))
    exact = train(tiny(architecture), rollout_func=fixed_rollouts()).gradients[0]
    for lacks in (False, True):
        monkeypatch.setattr(cpu_bfloat16, "lacks_bfloat16_kernels", lambda lacks=lacks: lacks)
        rounded = train(tiny(architecture), rollout_func=fixed_rollouts(), **PRECISIONS[precision]).gradients[0]
        errors[lacks] = relative_error(rounded, exact)
        assert bool(widened) == lacks
    assert 1e-4 < errors[True] < 1.5 * errors[False] < 0.15


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_decoders_copies_follow_a_bfloat16_model(tiny, monkeypatch, precision):
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu_linear, "lacks_bfloat16_kernels", lambda: True)
    torch.manual_seed(0)
    model = load_model(tiny("qwen2")).to(torch.bfloat16 if precision == "weights" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        (sample,) = decode(model, [[4, 5, 6]], 20)
    exact = token_logps(load_model(tiny("qwen2")), Row([4, 5, 6], sample.token_ids, 0, {}), 1.0)
    assert 1e-4 < (torch.tensor(sample.old_logps) - exact).abs().mean() < 0.05
