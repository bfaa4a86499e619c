"""A stand-in for vLLM's `LLM`, under TRL's own `VLLMGeneration`. It draws random tokens, and notes each call."""

import random
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import trl.generation.vllm_generation
import trl.trainer.grpo_trainer
from packaging.version import Version
from tiny_models import EOS

_VERSION = Version("0.35.0")
_LOGP = -2.0


class Engine:
    def __init__(self, events, return_sampling_mask=False, **_):
        self._events, self._has_masks, self._rng = events, return_sampling_mask, random.Random(0)
        worker = SimpleNamespace(model_runner=self)
        executor = SimpleNamespace(driver_worker=worker)
        self.llm_engine = SimpleNamespace(model_executor=executor, reset_encoder_cache=lambda: None)

    def sleep(self, level):
        self._events.append("sleep")

    def wake_up(self, tags):
        self._events.extend(f"wake_{tag}" for tag in tags)

    def reload_weights(self, weights_iterator, is_checkpoint_format):
        assert dict(weights_iterator)
        self._events.append("load")

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm, lora_request=None):
        self._events.append("generate")
        each = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
        return [
            SimpleNamespace(**prompt, outputs=[self._completion(params)])
            for prompt, params in zip(prompts, each, strict=True)
        ]

    def _completion(self, params):
        ids = [self._rng.randrange(4, 17) for _ in range(self._rng.randrange(params.max_tokens))] + [EOS]
        if getattr(params, "flat_logprobs", False):
            logprobs = SimpleNamespace(logprobs=[_LOGP] * len(ids))
        else:
            logprobs = [{token: SimpleNamespace(logprob=_LOGP, rank=1)} for token in ids]
        mask = SimpleNamespace(token_ids=[sorted({token, 5, 6}) for token in ids]) if self._has_masks else None
        return SimpleNamespace(token_ids=ids, logprobs=logprobs, sampling_mask=mask)


@contextmanager
def vllm_installed(events):
    def is_available(min_version="0"):
        return Version(min_version) <= _VERSION

    names = {"LLM": partial(Engine, events), "SamplingParams": SimpleNamespace}
    package = SimpleNamespace(**names, StructuredOutputsParams=SimpleNamespace)
    modules = dict.fromkeys(("vllm", "vllm.sampling_params"), package)
    with (
        mock.patch.multiple(trl.generation.vllm_generation, create=True, is_vllm_available=is_available, **names),
        mock.patch.object(trl.trainer.grpo_trainer, "is_vllm_available", is_available),
    ):
        sys.modules.update(modules)  # `patch.dict` would also unload whatever is imported meanwhile
        try:
            yield
        finally:
            for name in modules:
                del sys.modules[name]
