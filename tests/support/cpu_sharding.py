"""Lets a test's processes run real FSDP2, which accelerate keeps to accelerators, and DeepSpeed over gloo."""

import os

from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState


def allow():
    initialize = AcceleratorState.__init__

    def patched(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP  # each new state copies it
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)

    AcceleratorState.__init__ = patched
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles its own collectives
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
