"""Adapts TRL's vLLM integration: sampling masks, the weight sync, seeds, and a server's failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, set_seed

from trl_ext.errors import InputError, require_choice
from trl_ext.random_state import global_generators_kept
from trl_ext.samplers.protocol import Sampler
from trl_ext.samplers.vllm_colocated import ColocatedVLLMSampler
from trl_ext.samplers.vllm_server import VLLMServerSampler, retry_promptly, server_faults_explained
from trl_ext.trainer.distributed import reshard

_TOKEN_MODES = ("token_truncate", "token_mask")
_SAMPLING_FIELDS = ("repetition_penalty", "temperature", "top_p", "top_k", "min_p", "logprobs")


@contextmanager
def sampling_masks_where_usable(args: Any, has_unmasked_rows: bool) -> Iterator[None]:
    """Goes around TRL's constructor, which asks vLLM for each token's candidates whenever the correction is on.

    vLLM gives them only with `top_k`, and not on a CPU. Without them, the learner finds the candidates itself.
    """
    if args is None or not args.use_vllm:
        yield
        return
    corrects = args.vllm_importance_sampling_correction
    if corrects and args.loss_type == "vespo":  # TRL's own check is off with the correction
        require_choice("vllm_importance_sampling_mode", args.vllm_importance_sampling_mode, _TOKEN_MODES)
    has_grammar = args.vllm_structured_outputs_regex or "structured_outputs" in (args.generation_kwargs or {})
    # A server is asked afterwards, since TRL would warn of a bias that the learner removes.
    is_offered = args.top_k > 0 and args.vllm_mode == "colocate" and args.device.type != "cpu"
    args.vllm_importance_sampling_correction = corrects and bool(has_grammar or (is_offered and not has_unmasked_rows))
    try:
        yield
    finally:
        args.vllm_importance_sampling_correction = corrects


def set_up_vllm(trainer: Any, has_unmasked_rows: bool) -> int | None:
    """Returns the engine's context length. The changes to TRL's own calls also serve a `rollout_func` and tools."""
    args, generation = trainer.args, trainer.vllm_generation
    trainer.vllm_importance_sampling_correction = corrects = args.vllm_importance_sampling_correction
    generation.sync_weights = _from_shards(trainer)(generation.sync_weights)
    if args.vllm_mode == "colocate":
        set_seed(args.seed + trainer.accelerator.process_index)  # vLLM has just seeded by the rank alone
        generation.generate = _engine_seeded(trainer)(generation.generate)
        if trainer.accelerator.device.type == "cpu" and trainer.model.config.tie_word_embeddings:
            _repack_head_after_each_sync(generation)
        return args.vllm_max_model_length

    if client := getattr(generation, "vllm_client", None):
        retry_promptly(client)
    (server,) = trainer._processes.gather_results(lambda: [client.get_server_info()["model_config"]] if client else [])
    if corrects and args.top_k > 0 and not has_unmasked_rows:
        generation.return_sampling_mask = bool(server["return_sampling_mask"])
    mode, is_unprocessed = server["logprobs_mode"], _params(generation)["temperature"] == 1 and not filters(trainer)
    if mode != "processed_logprobs" and not (mode == "raw_logprobs" and is_unprocessed):
        raise InputError(
            f"The vLLM server reports `{mode}`, not the log-probs that it samples from after `temperature`, "
            "`top_k`, `top_p` and `min_p`. Start it with `--logprobs-mode processed_logprobs`."
        )
    generation.sync_weights = _faults_explained(trainer, client)(generation.sync_weights)
    generation.generate = _faults_explained(trainer, client)(generation.generate)
    return server["max_model_len"]


def vllm_sampler(trainer: Any) -> Sampler:
    generation, processes = trainer.vllm_generation, trainer._processes
    sleeps = generation.mode == "colocate" and generation.enable_sleep_mode

    def load_weights(version: int) -> None:
        if version != trainer._last_loaded_step:
            generation.sync_weights()
            trainer._last_loaded_step = version
            if sleeps:  # the sync has woken the weights
                generation.llm.wake_up(tags=["kv_cache"])

    def sleep() -> None:
        if sleeps:  # this discards the weights
            generation.sleep()
            trainer._last_loaded_step = -1

    if generation.mode == "server":
        client, has_masks = getattr(generation, "vllm_client", None), generation.return_sampling_mask
        return VLLMServerSampler(
            client, _params(generation), trainer._context_length, load_weights, processes, has_masks
        )
    return ColocatedVLLMSampler(
        generation.llm,
        _params(generation),
        load_weights=load_weights,
        sleep=sleep,
        seeded=partial(_engine_seeded, trainer),
        processes=processes,
        tensor_parallel_group=generation.tp_group if generation.tensor_parallel_size > 1 else None,
    )


def filters(trainer: Any) -> list[Any]:
    """Those that vLLM samples through, in its order, if it does not say which tokens they kept."""
    if not trainer.use_vllm or (trainer.vllm_generation.return_sampling_mask and trainer.rollout_func is None):
        return []
    chosen = _params(trainer.vllm_generation)
    kept = [MinPLogitsWarper(chosen["min_p"])] if chosen["min_p"] else []
    kept += [TopKLogitsWarper(chosen["top_k"])] if chosen["top_k"] > 0 else []
    return kept + ([TopPLogitsWarper(chosen["top_p"])] if chosen["top_p"] < 1 else [])


def _params(generation: Any) -> dict[str, Any]:
    params = {name: getattr(generation, name) for name in _SAMPLING_FIELDS} | generation.generation_kwargs
    if generation.structured_outputs_regex is not None:
        params["structured_outputs"] = {"regex": generation.structured_outputs_regex}
    params.pop("stop_strings", None)  # the requests carry them
    return params | {"min_p": params["min_p"] or 0.0}


@contextmanager
def _from_shards(trainer: Any) -> Iterator[None]:
    """Under FSDP2, TRL's sync fails on a weight that an evaluation has left whole."""
    reshard(trainer.model)
    yield


@contextmanager
def _faults_explained(trainer: Any, client: Any) -> Iterator[None]:
    with server_faults_explained(client, trainer.state.global_step):
        yield


@contextmanager
def _engine_seeded(trainer: Any) -> Iterator[None]:
    """A colocated engine draws from the global generators: on a GPU NumPy's, which environments reseed.

    Processes that share an engine each sample for themselves, and fall out of step unless they draw alike.
    """
    seeds = [int(torch.randint(2**32, ()))] * trainer.vllm_tensor_parallel_size
    if len(seeds) > 1:
        torch.distributed.all_gather_object(seeds, seeds[0], group=trainer.vllm_generation.tp_group)
    with global_generators_kept(trainer.accelerator.device):
        set_seed(seeds[0])
        yield


def _repack_head_after_each_sync(generation: Any) -> None:
    """On a CPU, vLLM multiplies by a packed copy of the output layer, and a sync misses it if the layer is tied."""
    sync = generation.sync_weights

    def sync_and_repack() -> None:
        sync()
        head = generation.llm.llm_engine.model_executor.driver_worker.model_runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)

    generation.sync_weights = sync_and_repack
