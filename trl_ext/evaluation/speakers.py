"""Draws replies with our decoder, with `generate` for models that the decoder does not serve, or with vLLM."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
from transformers import GenerationConfig

from trl_ext.engine.decoder import Dialogue, Request, Sample
from trl_ext.engine.dropout import without_dropout
from trl_ext.engine.randomness import torch_generators_kept
from trl_ext.engine.sampling import Sampler
from trl_ext.engine.support import keep_4bit_layout, packing_obstacle
from trl_ext.episodes.loop import Speak
from trl_ext.errors import InputError
from trl_ext.evaluation.policy import Policy
from trl_ext.models.generation_defaults import without_generation_defaults
from trl_ext.models.vllm_support import vllm_obstacle

logger = logging.getLogger("trl_ext")

_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class TorchSpeaker:
    """Serves one evaluation, during which the weights do not change."""

    batch_size = 64

    def __init__(self, policy: Policy) -> None:
        self._policy, config = policy, policy.config
        is_greedy = config.temperature == 0
        filters = {"temperature": config.temperature, "top_p": config.top_p, "top_k": config.top_k}
        self._generation: dict[str, Any] = {"do_sample": not is_greedy}
        self._generation |= filters | {"min_p": config.min_p} if not is_greedy else {}
        settings = GenerationConfig(**self._generation)
        self._sampler = Sampler(greedy=True) if is_greedy else Sampler.from_config(settings, config.temperature)

    @cached_property
    def _model(self) -> Any:
        model = self._policy.load()
        if obstacle := packing_obstacle(model):
            logger.warning(f"Generating with `generate`, not the fast decoder: {obstacle}.")
        keep_4bit_layout(model)
        return model

    @cached_property
    def _dialogue(self) -> Dialogue:
        return Dialogue(self._model, self._sampler)

    @property
    def device(self) -> torch.device:
        return self._model.device

    @contextmanager
    def batch(self, seed: int, has_one_turn: bool) -> Iterator[Speak]:
        model = self._model
        reply = self._generate if packing_obstacle(model) else partial(self._dialogue.reply, is_last=has_one_turn)
        with torch_generators_kept(model.device), _without_trainers_autocast(model):
            torch.manual_seed(seed)
            try:
                yield lambda requests: reply(requests) if requests else None
            except torch.OutOfMemoryError as error:
                raise InputError("A batch does not fit in memory. Run again with a lower `batch_size`.") from error
            finally:
                self._dialogue.start_over()

    def _generate(self, requests: Mapping[int, Request]) -> dict[int, Sample]:
        rows = sorted(requests, key=lambda row: len(requests[row].context))
        width, most = len(requests[rows[-1]].context), max(request.max_tokens for request in requests.values())
        if len(rows) > 1 and width + most > (self._policy.context_length or torch.inf):  # ended rows are carried along
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            return {row: s for half in halves for row, s in self._generate({r: requests[r] for r in half}).items()}

        samples, ended = {row: Sample() for row in rows}, dict.fromkeys(rows, False)

        def take_latest(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            for row, token in zip(rows, ids[:, -1].tolist(), strict=True):
                ended[row] = ended[row] or requests[row].take(samples[row], [token])
            return torch.tensor(list(ended.values()), device=ids.device)

        contexts = [list(requests[row].context) for row in rows]
        inputs = {
            "input_ids": [[0] * (width - len(ids)) + ids for ids in contexts],
            "attention_mask": [[0] * (width - len(ids)) + [1] * len(ids) for ids in contexts],
        }
        with without_dropout(self._model), without_generation_defaults(self._model):
            self._model.generate(
                **{name: torch.tensor(values, device=self.device) for name, values in inputs.items()},
                **self._generation,
                max_new_tokens=most,
                pad_token_id=0,
                use_cache=True,
                stopping_criteria=[take_latest],
            )
        return samples

    def close(self) -> None:
        for name in ("_dialogue", "_model"):
            vars(self).pop(name, None)


@contextmanager
def _without_trainers_autocast(model: Any) -> Iterator[None]:
    """Training leaves autocast inside `forward`, where it would hand bfloat16 to a CPU's prepared float32 weights."""
    if model.device.type != "cpu" or not hasattr(model, "_original_forward"):
        yield
        return
    wrapped, model.forward = model.forward, model._original_forward
    try:
        yield
    finally:
        model.forward = wrapped


class VLLMSpeaker:
    batch_size = 2048
    device = torch.device("cpu")  # vLLM samples in a process of its own

    def __init__(self, policy: Policy) -> None:
        if obstacle := vllm_obstacle(policy.source):
            raise InputError(f"vLLM cannot serve the adapter {policy.name}, since {obstacle}. Remove `use_vllm`.")
        if find_spec("vllm") is None:
            raise InputError('`use_vllm` needs vLLM. On Python 3.14, install it with `pip install ".[vllm]"`.')
        self._policy = policy
        self._engine: Any = None
        self._adapter: Any = None

    @contextmanager
    def batch(self, seed: int, has_one_turn: bool) -> Iterator[Speak]:
        """Only the engine is seeded, since a seed for each request slows vLLM's sampler."""
        if self._engine is None:
            self._start(seed)
        yield lambda requests: self._reply(requests) if requests else None

    def _start(self, seed: int) -> None:
        import vllm
        from huggingface_hub import snapshot_download
        from vllm.lora.request import LoRARequest

        saved, config = self._policy.source, self._policy.config
        options = {
            "dtype": config.dtype,
            "tensor_parallel_size": config.vllm_tensor_parallel_size,
            "gpu_memory_utilization": config.vllm_gpu_memory_utilization,
            "max_model_len": config.vllm_max_model_length,
            **saved.hub_options(saved.base),
        }
        if saved.adapter is not None:
            rank = next((rank for rank in _VLLM_LORA_RANKS if rank >= saved.adapter.r), saved.adapter.r)
            options |= {"enable_lora": True, "max_lora_rank": rank}
            is_local = os.path.isdir(saved.name)
            folder = saved.name if is_local else snapshot_download(saved.name, revision=config.model_revision)
            self._adapter = LoRARequest("evaluated", 1, folder)
        self._engine = vllm.LLM(saved.base, seed=seed, **{k: v for k, v in options.items() if v is not None})

    def _reply(self, requests: Mapping[int, Request]) -> dict[int, Sample]:
        from vllm import SamplingParams

        config = self._policy.config
        shared = {name: getattr(config, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        shared["stop_token_ids"] = list(self._policy.stop_ids(is_chat=bool(self._policy.tokenizer.chat_template)))
        outputs = self._engine.generate(
            [{"prompt_token_ids": list(request.context)} for request in requests.values()],
            [
                SamplingParams(max_tokens=r.max_tokens, stop=list(r.stops), skip_special_tokens=False, **shared)
                for r in requests.values()
            ],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        samples = {row: Sample() for row in requests}
        for (row, request), output in zip(requests.items(), outputs, strict=True):
            request.take(samples[row], output.outputs[0].token_ids)
        return samples

    def close(self) -> None:
        if self._engine is not None:
            self._engine.llm_engine.engine_core.shutdown()


type Speaker = TorchSpeaker | VLLMSpeaker
