"""The overrides of TRL's trainer. No other package touches TRL's private names."""

import trl

from trl_ext.errors import InputError

if not trl.__version__.startswith("1.21."):
    raise InputError(f"trl-ext needs TRL 1.21, but {trl.__version__} is installed. Run: pip install 'trl==1.21.*'")

from trl_ext.trainer.grpo import GRPOTrainer

__all__ = ["GRPOTrainer"]
