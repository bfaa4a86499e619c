"""Where a reply ends, and which part of it is graded, under the chat templates of real models."""

from itertools import product
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from harness import SETTINGS, train
from small_envs import SAMPLERS, Spy, play, rollouts_of, scripted
from tiny_models import TEMPLATE, TEXT, load_model, make_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from trl_ext import ExternalTraces, GRPOTrainer, evaluate
from trl_ext.collect.chat_template import ChatTemplate
from trl_ext.rewards import math_reward

QUESTION = Dataset.from_list([{"prompt": [{"role": "user", "content": "2+2?"}], "answer": "4"}] * 4)
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
FAMILIES = {
    "gptoss": (
        CHANNELS,
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
    ),
    "gemma4": (["<|turn>", "<|channel>", "<channel|>", "<turn|>"], "<|channel>thought\n{}<channel|>{}<turn|>"),
    "qwen3": (["<|im_start|>", "<think>", "</think>", "<|im_end|>"], "<think>{}</think>{}<|im_end|>"),
}


def with_template(tiny, name, special_tokens):
    tokenizer = make_tokenizer(TEXT)
    tokenizer.add_special_tokens({"extra_special_tokens": special_tokens})
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    model = load_model(tiny(alphabet=TEXT))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model, tokenizer


def saying(model, tokenizer, reply):
    """Makes the real samplers draw `reply` in every row."""
    ids, calls = tokenizer(reply, add_special_tokens=False)["input_ids"], []

    def force(_module, _inputs, logits):
        if not torch.is_grad_enabled():
            calls.append(1)
            return torch.full_like(logits, -1e4).index_fill(-1, torch.tensor(ids[(len(calls) - 1) % len(ids)]), 0)

    model.get_output_embeddings().register_forward_hook(force)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tried", "final", "reward"), [(5, 4, 1), (4, 5, 0), (4, None, 0)])
def test_reasoning_is_not_graded_in_training_or_evaluation(tiny, family, tried, final, reward):
    special_tokens, form = FAMILIES[family]
    model, tokenizer = with_template(tiny, family, special_tokens)
    reply = form.format(f"\\boxed{{{tried}}}", f"\\boxed{{{final}}}" if final else "No idea.")
    saying(model, tokenizer, reply)
    settings = {"reward": math_reward, "tokenizer": tokenizer, "num_samples": 1, "max_completion_length": 99}
    assert evaluate(model, QUESTION, **settings)["reward"].value == reward

    config = trl.GRPOConfig("out", **SETTINGS | {"max_completion_length": 99, "gradient_accumulation_steps": 1})
    trainer = GRPOTrainer(model, math_reward, config, QUESTION, processing_class=tokenizer)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == reward


def test_an_environment_gets_a_channel_of_reasoning_in_think_tags(tiny):
    special_tokens, form = FAMILIES["gptoss"]
    model, tokenizer = with_template(tiny, "gptoss", special_tokens)
    replies, options = [], {"max_turn_length": 99, "max_completion_length": 99, "gradient_accumulation_steps": 1}
    saying(model, tokenizer, form.format("Up?", "Down"))
    play(model, scripted("Move.", log=replies), processing_class=tokenizer, diagnostics_steps=0, **options)
    assert replies == [["<think>Up?</think>Down"]] * 4


def test_a_trace_ends_as_a_sample_does(tiny):
    model, tokenizer = with_template(tiny, "phi3_5", ["<|user|>", "<|assistant|>", "<|end|>"])
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    model.generation_config.eos_token_id = [end, tokenizer.eos_token_id]
    spy, dataset = Spy(), QUESTION.add_column("trace", ["4"] * 4).add_column("flat", [False] * 4)
    train(model, dataset=dataset, processing_class=tokenizer, plugins=[ExternalTraces(), spy])
    assert spy.generated[0][0].rollouts[0].completion_ids.tolist() == [tokenizer.convert_tokens_to_ids("4"), end]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_reply_ends_at_a_stop_string_and_is_not_cut(tiny, sampler):
    spy, stops = Spy(), {"generation_kwargs": {"stop_strings": ["3", "+ "]}, "max_completion_length": 200}
    result = train(tiny(), plugins=[spy], mask_truncated_completions=True, **stops, **SAMPLERS[sampler])
    rollouts = rollouts_of(spy.generated[0])
    texts = [result.trainer.processing_class.decode(rollout.completion_ids) for rollout in rollouts]
    assert all(text.endswith(("3", "+ ", "<eos>")) and "3" not in text[:-1] and "+ " not in text[:-1] for text in texts)
    assert any(text.endswith("3") for text in texts)
    assert result.logs[0]["completions/clipped_ratio"] == 0
    assert all(rollout.action_mask.all() for rollout in rollouts)


def test_stops_are_found_as_in_the_decoded_text():
    """With SentencePiece's decoding, which drops a leading space and joins bytes."""
    tokens = ["<eos>", "\u2581", "\u2581a", "</", "a>", "<0x0A>", "<0xC3>", "<0xA9>"]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<eos>"))
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=TEMPLATE)
    template = ChatTemplate(tokenizer)
    replies = [list(ids) for ids in product(range(len(tokens)), repeat=3)]
    for stops in (["</a>"], ["\n"], ["a "], ["\u00e9"], ["</a>", "\u00e9"]):
        expected = [ids for ids in replies if any(stop in tokenizer.decode(ids) for stop in stops)]
        assert expected
        assert [ids for ids in replies if template.stops([], stops).spell(ids, stops)] == expected
