"""Adapts TRL's vLLM integration: sampling masks, the weight sync, seeds, and a server's failures."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import trl
from accelerate.utils import broadcast_object_list, gather_object
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, set_seed

from trl_ext.engine.stages import Stages
from trl_ext.errors import InputError, require_choice
from trl_ext.trainer.generators import global_generators_kept
from trl_ext.trainer.processes import DistributedTrainer, reshard

_TOKEN_MODES = ("token_truncate", "token_mask")
_RETRY_BACKOFF_SECONDS = 0.5  # TRL's five retries then take 15 s, not a minute


@contextmanager
def sampling_masks_where_usable(args: Any, has_unmasked_rows: bool) -> Iterator[None]:
    """Goes around TRL's constructor, which asks vLLM for each token's candidates whenever the correction is on.

    vLLM gives them only with `top_k`, and not on a CPU. Without them, the planner finds the candidates itself.
    """
    if args is None or not args.use_vllm:
        yield
        return
    corrects = args.vllm_importance_sampling_correction
    if corrects and args.loss_type == "vespo":  # TRL's own check is off with the correction
        require_choice("vllm_importance_sampling_mode", args.vllm_importance_sampling_mode, _TOKEN_MODES)
    has_grammar = args.vllm_structured_outputs_regex or "structured_outputs" in (args.generation_kwargs or {})
    is_offered = args.top_k > 0 and (args.vllm_mode == "server" or args.device.type != "cpu")
    args.vllm_importance_sampling_correction = corrects and bool(has_grammar or (is_offered and not has_unmasked_rows))
    trl_logger = logging.getLogger(trl.GRPOTrainer.__module__)
    trl_logger.addFilter(_applies_here)
    try:
        yield
    finally:
        trl_logger.removeFilter(_applies_here)
        args.vllm_importance_sampling_correction = corrects


def _applies_here(record: logging.LogRecord) -> bool:
    """TRL warns that filters bias the correction if a server has no masks to give. The planner removes that bias."""
    return "importance ratio is biased" not in record.getMessage()


class VLLMTrainer(DistributedTrainer):
    _stages: Stages

    def _set_up_vllm(self) -> None:
        self.vllm_importance_sampling_correction = self.args.vllm_importance_sampling_correction
        if not self.use_vllm:
            return
        generation = self.vllm_generation
        generation.sync_weights = self._from_shards()(generation.sync_weights)
        if self.vllm_mode == "server":
            self._check_server()
            generation.sync_weights = self._server_faults_explained()(generation.sync_weights)
            generation.generate = self._server_faults_explained()(generation.generate)
            return
        set_seed(self.args.seed + self.accelerator.process_index)  # vLLM has just seeded by the rank alone
        generation.generate = self._engine_seeded()(generation.generate)
        if self.accelerator.device.type == "cpu" and self.model.config.tie_word_embeddings:
            _repack_head_after_each_sync(generation)

    @contextmanager
    def _from_shards(self) -> Iterator[None]:
        """Under FSDP2, TRL's sync fails on a weight that an evaluation has left whole."""
        reshard(self.model)
        yield

    @contextmanager
    def _engine_seeded(self) -> Iterator[None]:
        """A colocated engine draws from the global generators: on a GPU NumPy's, which environments reseed.

        Processes that share an engine each sample for themselves, and fall out of step unless they draw alike.
        """
        seeds = [int(torch.randint(2**32, ()))] * self.vllm_tensor_parallel_size
        if len(seeds) > 1:
            torch.distributed.all_gather_object(seeds, seeds[0], group=self.vllm_generation.tp_group)
        with global_generators_kept(self.accelerator.device):
            set_seed(seeds[0])
            yield

    def _check_server(self) -> None:
        mode = None
        if self.accelerator.is_main_process:
            client = self.vllm_generation.vllm_client
            for adapter in client.session.adapters.values():
                adapter.max_retries.backoff_factor = _RETRY_BACKOFF_SECONDS
            mode = client.get_server_info()["model_config"]["logprobs_mode"]
        (mode,) = broadcast_object_list([mode])
        temperature = (self.args.generation_kwargs or {}).get("temperature", self.temperature)
        is_unprocessed = temperature == 1 and not self._vllm_filters()
        if mode != "processed_logprobs" and not (mode == "raw_logprobs" and is_unprocessed):
            raise InputError(
                f"The vLLM server reports `{mode}`, not the log-probs that it samples from after `temperature`, "
                "`top_k`, `top_p` and `min_p`. Start it with `--logprobs-mode processed_logprobs`."
            )

    def _vllm_context_length(self) -> int | None:
        if not self.use_vllm or self.vllm_mode != "server":
            return self.args.vllm_max_model_length if self.use_vllm else None
        client = self.vllm_generation.vllm_client if self.accelerator.is_main_process else None
        return gather_object([client.get_server_info()["model_config"]["max_model_len"]] if client else [])[0]

    def _vllm_filters(self) -> list[Any]:
        """The filters that vLLM samples through, in its order, if it does not say which tokens they kept."""
        if not self.use_vllm or (self.vllm_generation.return_sampling_mask and self.rollout_func is None):
            return []
        chosen = {"min_p": self.min_p, "top_k": self.top_k, "top_p": self.top_p} | (self.args.generation_kwargs or {})
        filters = [MinPLogitsWarper(chosen["min_p"])] if chosen["min_p"] else []
        filters += [TopKLogitsWarper(chosen["top_k"])] if chosen["top_k"] > 0 else []
        return filters + ([TopPLogitsWarper(chosen["top_p"])] if chosen["top_p"] < 1 else [])

    @contextmanager
    def _server_faults_explained(self) -> Iterator[None]:
        from requests import RequestException  # installed with vLLM

        try:
            yield
        except RequestException as error:
            raise ConnectionError(
                f"The vLLM server at {self.vllm_generation.vllm_client.base_url} stopped answering at step "
                f"{self.state.global_step + 1}. Its log has the reason. Restart it, and resume. The cause: {error}"
            ) from error


def _repack_head_after_each_sync(generation: Any) -> None:
    """On a CPU, vLLM multiplies by a packed copy of the output layer, and a sync misses it if the layer is tied."""
    sync = generation.sync_weights

    def sync_and_repack() -> None:
        sync()
        head = generation.llm.llm_engine.model_executor.driver_worker.model_runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)

    generation.sync_weights = sync_and_repack
