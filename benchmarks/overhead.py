"""Processor time outside the model, with stand-ins for vLLM and for the model."""

import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace
from typing import Literal
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainerCallback
from transformers.modeling_outputs import BaseModelOutputWithPast
from trl.generation import vllm_generation
from trl.trainer.utils import FusedCausalLMOutput

from trl_ext.data import word_problems

from .processes import apart
from .timing import LABELS, MODEL, TRAINERS, step_config, train, with_range

GROUP_SIZE, LOGPROB = 8, -1.0


class ProcessorClock(TrainerCallback):
    def __init__(self):
        self.uncounted, self.readings = 0.0, []

    def on_log(self, *args, logs, **kwargs):
        if "reward" in logs:
            self.readings.append(time.process_time() - self.uncounted)

    @contextmanager
    def stopped(self):
        start = time.process_time()
        yield
        self.uncounted += time.process_time() - start


@dataclass
class Logprob:
    logprob: float
    rank: int


class Engine:
    """Answers each prompt with a stretch of `text_ids` and the end token."""

    def __init__(self, text_ids, eos, tokens, clock):
        self.text_ids, self.eos, self.tokens, self.clock = text_ids, eos, tokens, clock
        self.positions = {token: {token: Logprob(LOGPROB, 1)} for token in {*text_ids, eos}}
        self.llm_engine, self.reset_prefix_cache = MagicMock(), lambda: None
        self.draw, self.outputs = np.random.default_rng(0), []

    def generate(self, prompts, sampling_params, **_):
        with self.clock.stopped():
            params = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
            self.outputs = [*map(self._answer, prompts, params, strict=True)]  # kept, so that they are freed here too
        return self.outputs

    def _answer(self, prompt, params):
        start = self.draw.integers(len(self.text_ids) - self.tokens)
        ids = [*self.text_ids[start : start + self.tokens - 1], self.eos]
        if getattr(params, "flat_logprobs", False):
            logprobs = SimpleNamespace(token_ids=ids, logprobs=[LOGPROB] * len(ids), start_indices=[*range(len(ids))])
        else:
            logprobs = [self.positions[token] for token in ids]
        output = SimpleNamespace(token_ids=ids, logprobs=logprobs, sampling_mask=None, finish_reason="stop")
        return SimpleNamespace(prompt_token_ids=prompt["prompt_token_ids"], outputs=[output])


@contextmanager
def in_place_of_vllm(engine):
    """TRL has imported vLLM's names already, if it is installed. Ours imports them as it samples."""
    vllm = SimpleNamespace(SamplingParams=SimpleNamespace, StructuredOutputsParams=SimpleNamespace)
    vllm.__spec__ = ModuleSpec("vllm", None)
    names = {"LLM": lambda **_: engine, "SamplingParams": SimpleNamespace}
    names["is_vllm_available"] = lambda min_version=None: min_version is None
    sys.modules["vllm"] = sys.modules["vllm.sampling_params"] = vllm
    try:
        with patch.multiple(vllm_generation, create=True, **names):
            yield
    finally:
        del sys.modules["vllm"], sys.modules["vllm.sampling_params"]


def hollow_out(model, clock):
    """The backbone is still called, so hooks on it run, and count."""
    weight = model.model.norm.weight

    def backbone(input_ids):
        return BaseModelOutputWithPast(torch.zeros(1, 1, 1).expand(*input_ids.shape, 1))

    def forward(input_ids, labels=None, shift_labels=None, **_):
        model.model(input_ids)
        with clock.stopped():
            shape = labels[:, 1:].shape if shift_labels is None else shift_labels.shape
            logps = torch.full(shape, LOGPROB) * weight[0]
            return FusedCausalLMOutput(log_probs=logps, entropy=torch.ones(shape))

    model.model.forward, model.forward = backbone, forward


def reward(completions, is_equal, **_):
    return [0.0 if equal else float(row % 2) for row, equal in enumerate(is_equal)]


def measure(side, model, steps, rows, tokens, micro_batch):
    """The seconds of each step after the first."""
    clock, tokenizer = ProcessorClock(), AutoTokenizer.from_pretrained(model, padding_side="left")
    problems = list(word_problems(max(tokens, (steps + 1) * rows // GROUP_SIZE)))
    problems = [{"prompt": problem["prompt"], "is_equal": n % 10 in (1, 4, 7)} for n, problem in enumerate(problems)]
    texts = tokenizer([row["prompt"][-1]["content"] for row in problems], add_special_tokens=False)["input_ids"]
    engine = Engine([token for text in texts for token in text], tokenizer.eos_token_id, tokens, clock)
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": tokens + 1024}
    settings = {"num_generations": GROUP_SIZE, "max_completion_length": tokens, "shuffle_dataset": False}
    with tempfile.TemporaryDirectory() as folder, in_place_of_vllm(engine):
        LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=tokenizer.eos_token_id)).save_pretrained(folder)
        config = step_config(folder, steps, rows, micro_batch, False, use_vllm=True, **settings)
        trainer = TRAINERS[side](folder, reward, config, Dataset.from_list(problems), processing_class=tokenizer)
        hollow_out(trainer.model, clock)
        train(trainer, clock)
    return [after - before for before, after in pairwise(clock.readings)]


def overhead(
    sides: Sequence[Literal[*TRAINERS]] = tuple(TRAINERS),
    model: str = MODEL,
    steps: int = 3,
    rows: int = 1024,
    tokens: int = 2000,
    micro_batch: int = 8,
):
    """Processor seconds outside the model in a large step with colocated vLLM. --model gives only the tokenizer.

    On a GPU, the host does this work while the device waits. Each side runs its own `train()` around two stand-ins: an
    engine that answers at once in vLLM's output types, and a model whose log-probs are one weight.

    Counted: the processor time of all threads from the end of one step's log to the end of the next, after a step of
    warm-up. That is loading and tokenizing prompts, reading the engine's outputs, decoding, a cheap reward, advantages,
    padding or packing, the loss and its backward pass, the optimizer and the metrics. Tensor arithmetic around the loss
    counts on both sides, although a GPU would do it. Three groups in ten have equal rewards.

    Not counted: the engine, with building and freeing its outputs, its weight sync, and the model's forward pass, of
    which attention over a pack is a part. Stock's outputs, a dict for each token, are shared between rows, which
    favours stock.
    """
    for side in sides:
        seconds = apart(measure, side, model, steps, rows, tokens, micro_batch)
        yield {"Trainer": LABELS[side], "Processor time a step (range)": with_range(seconds, ".2f", " s")}
