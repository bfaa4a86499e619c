"""What DDP, FSDP and DeepSpeed need beyond transformers' own set-up, and the launches that are refused."""

import os
import sys
from collections.abc import Callable
from typing import Any, override

from accelerate import PartialState
from accelerate.utils import DistributedType
from torch import nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from transformers import TrainerCallback

from trl_ext.errors import InputError
from trl_ext.processes import Processes


def set_up_processes(trainer: Any) -> None:
    check_launch(trainer)
    # Python's default, a fork server, runs a script's top level again in each worker, and cannot pass it a lambda.
    if sys.platform == "linux" and trainer.args.dataloader_num_workers:
        trainer.args.dataloader_multiprocessing_context = trainer.args.dataloader_multiprocessing_context or "fork"
    if trainer.is_fsdp_enabled and trainer.args.sync_ref_model:
        trainer.add_callback(_Reshard(trainer.ref_model))


def is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)


def undo_evaluation_set_up(trainer: Any) -> None:
    """`evaluate()` marks the model as prepared. It would then get no DDP wrapper, and each process train alone."""
    if trainer.deepspeed is not None:
        raise InputError(
            "DeepSpeed cannot train after `evaluate()`, which sets it up for inference. Set `eval_on_start=True` "
            "in place of that call."
        )
    if trainer.accelerator.num_processes > 1 and not is_sharded(trainer.accelerator):
        trainer.model_wrapped = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        trainer.model._is_accelerate_prepared = False


def let_fsdp_generate(model: nn.Module, accelerator: Any) -> None:
    """transformers does this only in `train()`. Without it, `generate` bypasses the root of a model with an adapter."""
    if accelerator.is_fsdp2 and "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")


def on_first_process[T](action: Callable[[], T]) -> T:
    """Every process gets its result or raises, so that none goes on or waits alone."""
    state = PartialState()
    processes = Processes(state.process_index, state.num_processes)
    return processes.gather_results(lambda: [action()] if state.is_main_process else [])[0]


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP2 leaves a model's last layers whole."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


class _Reshard(TrainerCallback):
    """`sync_ref_model` mixes the policy's shards into the reference's."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @override
    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        reshard(self._model)


def check_launch(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise InputError(
            f"{os.environ['WORLD_SIZE']} processes were launched, but each would train alone: accelerate finds no "
            "accelerator. To train on CPUs, set `use_cpu=True`."
        )
    if (args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true") and not trainer.is_fsdp_enabled:
        raise InputError(
            "FSDP is asked for, but accelerate would not shard this run: it needs accelerators and a distributed "
            "launch. Use `accelerate launch` on GPUs, or turn FSDP off."
        )
    if trainer.get_tp_size() > 1:  # the model's own and DeepSpeed's, as well as accelerate's
        raise InputError("Training with tensor parallelism is not supported. Use DDP, FSDP or DeepSpeed ZeRO.")
    # TRL looks only at its own config, and so misses these in accelerate's.
    if trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1:
        raise InputError("Context and sequence parallelism are not supported. Set `cp_size` and `sp_size` to 1.")
    if not args.use_vllm and (trainer.is_fsdp_enabled or trainer._dist.is_zero3):
        _check_sharded_generation(trainer)


def _check_sharded_generation(trainer: Any) -> None:
    """Processes that hold shards must call the model equally often, or they wait for each other for ever."""
    is_gathered = not trainer.is_fsdp_enabled and trainer.args.ds3_gather_for_generation
    out_of_step = {
        "`tools`, or an `environment_factory` that has tools,": trainer.tools,
        "`use_transformers_continuous_batching`": trainer.use_transformers_continuous_batching and not is_gathered,
    }
    for setting, active in out_of_step.items():
        if active:
            raise InputError(
                f"{setting} cannot be combined with {'FSDP' if trainer.is_fsdp_enabled else 'ZeRO-3'}: the processes "
                "would fall out of step as they generate. Set `use_vllm=True`, or use DDP or ZeRO-2."
            )
