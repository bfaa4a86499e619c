"""Starts the sampler that an evaluation asks for. Nothing is loaded until a sample is missing."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import GenerationConfig

from trl_ext.errors import InputError
from trl_ext.evaluation.evaluated_model import EvaluatedModel
from trl_ext.models.generation_defaults import without_generation_defaults
from trl_ext.models.support import keep_4bit_layout, packing_obstacle
from trl_ext.models.vllm_support import vllm_obstacle
from trl_ext.random_state import torch_generators_kept
from trl_ext.samplers.decoder import DecoderSampler
from trl_ext.samplers.generate import GenerateSampler, without_autocast_wrapper
from trl_ext.samplers.logits_processor import LogitsProcessor
from trl_ext.samplers.protocol import Sampler
from trl_ext.samplers.vllm_colocated import ColocatedVLLMSampler
from trl_ext.samplers.vllm_server import VLLMServerSampler, retry_promptly, server_faults_explained

logger = logging.getLogger("trl_ext")

_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Backend(ExitStack):
    """Serves one evaluation, during which the weights do not change."""

    def __init__(self, policy: EvaluatedModel) -> None:
        super().__init__()
        self._policy, config = policy, policy.config
        self._sampler: Sampler | None = None
        self._device = torch.device("cpu")
        self._params = {name: getattr(config, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        self.batch_size = config.batch_size or (2048 if config.use_vllm else 64)
        self.context_length = policy.context_length
        if config.use_vllm and (obstacle := vllm_obstacle(policy.source)):
            raise InputError(f"vLLM cannot serve the adapter {policy.name}, since {obstacle}. Remove `use_vllm`.")
        if config.use_vllm and find_spec("vllm") is None:
            raise InputError('`use_vllm` needs vLLM. On Python 3.14, install it with `pip install ".[vllm]"`.')
        if config.vllm_server_base_url:
            self._client, self.context_length = _connect(config.vllm_server_base_url, policy.source.base)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[Sampler]:
        """Of vLLM only the engine is seeded, as it starts, since a seed for each request slows its sampler."""
        config = self._policy.config
        if self._sampler is None and config.use_vllm:
            self._sampler = self._server_sampler() if config.vllm_server_base_url else self._engine_sampler(seed)
        self._sampler = self._sampler or self._torch_sampler()
        with torch_generators_kept(self._device):
            torch.manual_seed(seed)
            try:
                yield self._sampler
            except torch.OutOfMemoryError as error:
                raise InputError("A batch does not fit in memory. Run again with a lower `batch_size`.") from error

    def _torch_sampler(self) -> Sampler:
        model, temperature = self._policy.load(), self._params["temperature"]
        self._device = model.device
        keep_4bit_layout(model)
        sampling = self._params | {"do_sample": True} if temperature else {"do_sample": False}
        config = GenerationConfig(**sampling, pad_token_id=0, use_cache=True)
        if obstacle := packing_obstacle(model):
            logger.warning(f"Generating with `generate`, not the fast decoder: {obstacle}.")
            return GenerateSampler(partial(_plain_model, model), config, self.context_length)
        processor = LogitsProcessor.from_config(config, temperature) if temperature else LogitsProcessor(greedy=True)
        return DecoderSampler(model, processor, partial(_without_trainers_autocast, model))

    def _engine_sampler(self, seed: int) -> Sampler:
        import vllm
        from vllm.lora.request import LoRARequest

        saved, config, adapter = self._policy.source, self._policy.config, None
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
            adapter = LoRARequest("evaluated", 1, self._adapter_folder())
        llm = vllm.LLM(saved.base, seed=seed, **{name: value for name, value in options.items() if value is not None})
        self.callback(llm.llm_engine.engine_core.shutdown)
        return ColocatedVLLMSampler(llm, self._params, adapter)

    def _server_sampler(self) -> Sampler:
        if self._policy.source.adapter is not None:
            self._client.model = f"trl-ext-eval-{uuid.uuid4().hex}"  # the server's prefix cache goes by this name
            with server_faults_explained(self._client, None):
                self._client.load_lora_adapter(self._client.model, self._adapter_folder())
            self.callback(self._client.unload_lora_adapter, self._client.model)
        return VLLMServerSampler(self._client, self._params, self.context_length)

    def _adapter_folder(self) -> str:
        name, revision = self._policy.name, self._policy.config.model_revision
        return os.path.abspath(name) if os.path.isdir(name) else snapshot_download(name, revision=revision)


def _connect(url: str, model: str) -> tuple[Any, int]:
    """A client of a server that runs `model`, and that server's context length."""
    from trl.generation.vllm_client import VLLMClient

    client = VLLMClient(base_url=url)
    retry_promptly(client)
    served = client.session.get(f"{client.base_url}/v1/models").json()["data"][0]
    if os.path.realpath(served["root"]) != os.path.realpath(model):
        raise InputError(
            f"The vLLM server at {url} runs {served['root']!r}, so its scores would not be those of {model!r}. Start "
            "it with that model."
        )
    return client, served["max_model_len"]


@contextmanager
def _plain_model(model: Any) -> Iterator[Any]:
    with without_generation_defaults(model), _without_trainers_autocast(model):
        yield model


def _without_trainers_autocast(model: Any) -> Any:
    """Training leaves autocast inside `forward`, where it would hand bfloat16 to a CPU's prepared float32 weights."""
    return without_autocast_wrapper(model) if model.device.type == "cpu" else nullcontext()
