"""Long rows get the model's own gradient, from masks that do not grow with the square of their length."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from formula import assert_follows_objective
from harness import problems, train
from tiny_models import load_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_ext.models import packing


def train_on(folder, prompt_length, completion_lengths, **options):
    """Two groups, whose rows have these lengths."""
    prompts = [("12+345=6 " * prompt_length)[start : start + prompt_length] for start in (0, 1)]

    def rollout(prompts, trainer):
        rng = torch.Generator().manual_seed(0)
        completions = [torch.randint(4, 17, (n,), generator=rng).tolist() for n in completion_lengths * 2]
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}

    rows = len(completion_lengths)
    options |= {"num_generations": rows, "per_device_train_batch_size": 2 * rows, "gradient_accumulation_steps": 1}
    dataset = problems(prompt=prompts * 2, flat=[False] * 4)
    return train(folder, dataset=dataset, rollout_func=rollout, max_completion_length=2048, **options)


@pytest.fixture
def calls(monkeypatch):
    seen, attention = [], F.scaled_dot_product_attention

    def note(query, key, value, attn_mask=None, **options):
        seen.append(SimpleNamespace(query=query, key=key, value=value, mask=attn_mask, **options))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the fallback would build every score
            return attention(query, key, value, attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", note)
    return seen


@pytest.mark.parametrize("prompt_length", [1, 4, 5, 6, 23])
@pytest.mark.parametrize("window", [2, 5, 12])
def test_windowed_rows_get_the_models_own_gradient(tiny, monkeypatch, window, prompt_length):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 8)
    folder = tiny("mistral", sliding_window=window)
    # Rows that share a block, fill one, spill by a token, and end on and off a chunk's edge.
    result = train_on(folder, prompt_length, [1, 3, 5, 9, 10, 18, 26, 45])
    assert_follows_objective(result, load_model(folder))


def test_windowed_and_full_layers_at_the_real_block_size(tiny):
    folder = tiny("qwen2", sliding_window=100)
    result = train_on(folder, 150, [20, 30, 1300], gradient_checkpointing=True)
    assert_follows_objective(result, load_model(folder))


def mask_sizes(calls, *args):
    """The entries of each mask that a step allocates."""
    calls.clear()
    train_on(*args)
    masks = [call.mask for call in calls if call.mask is not None]
    return list({mask.data_ptr(): mask.untyped_storage().nbytes() // mask.itemsize for mask in masks}.values())


@pytest.mark.parametrize(("architecture", "masks"), [("llama", []), ("mistral", [16 * 24])])
@pytest.mark.parametrize("length", [100, 800])
def test_long_rows_share_one_band_or_need_no_mask(tiny, monkeypatch, calls, architecture, masks, length):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 16)
    assert mask_sizes(calls, tiny(architecture), length, [length, length + 1]) == masks
    assert calls


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_masks_grow_in_step_with_the_pack(tiny, monkeypatch, calls, architecture):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 16)
    few, many = (mask_sizes(calls, tiny(architecture), 8, [9] * rows) for rows in (4, 32))
    assert max(many) == max(few)
    assert sum(many) <= 8 * sum(few)


@pytest.mark.parametrize(("architecture", "growth"), [("llama", 8), ("mistral", 1)])
def test_masks_of_short_rows_cover_only_the_prompt_that_they_see(tiny, monkeypatch, calls, architecture, growth):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 16)
    short, long = (mask_sizes(calls, tiny(architecture), length, [9, 9]) for length in (100, 800))
    assert 0 < sum(long) <= growth * sum(short)


@pytest.mark.parametrize("bf16", [False, True])
def test_calls_meet_the_conditions_of_the_fused_cuda_kernels(tiny, monkeypatch, calls, bf16):
    """As set by `sdp_utils.cpp` and `preprocess_mask` in torch."""
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 16)
    train_on(tiny("qwen2"), 7, [3, 4, 21, 70], bf16=bf16)
    assert {call.is_causal for call in calls} == {False, True}
    for call in calls:
        assert call.query.shape[:2] == call.key.shape[:2] == call.value.shape[:2]
        assert call.mask is not None or call.query.size(2) == call.key.size(2)
        for tensor in (call.query, call.key, call.value, *([] if call.mask is None else [call.mask])):
            assert tensor.dtype == (torch.bfloat16 if bf16 else torch.float32)
            assert tensor.stride(-1) == 1
            assert all(offset % 8 == 0 for offset in (tensor.storage_offset(), *tensor.stride()[:-1]))
