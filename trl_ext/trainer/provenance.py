"""What a run trains from, so that it never resumes from another model, data or reward unasked."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset

from trl_ext.data.checks import first_row
from trl_ext.errors import InputError
from trl_ext.evaluation.identity import identity

_MOST_ROWS = 20_000
_VALUES_PER_WEIGHT = 64
ADAPTIVE_SCHEDULES = ("reduce_lr_on_plateau", "greedy")
"""They follow `metric_for_best_model`, and their rate is no function of the step."""


def provenance(trainer: Any, env: Any) -> dict[str, Any]:
    """Taken as training first begins, before the weights and the rewards' own variables change."""
    args = trainer.args
    rewards = zip(trainer.reward_funcs, trainer.reward_func_names, trainer.reward_weights.tolist(), strict=True)
    # DeepSpeed loads these its own way. Elsewhere their new values are applied.
    fixed = ["weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"] * trainer.is_deepspeed_enabled
    if trainer.is_deepspeed_enabled or args.lr_scheduler_type in ADAPTIVE_SCHEDULES:
        fixed.append("learning_rate")
    return {
        "model": _base_model(trainer.model),
        "the reward": ", ".join(
            (name if isinstance(function, torch.nn.Module) else identity(function)) + f" x {weight:g}" * (weight != 1)
            for function, name, weight in rewards
        ),
        "the environment": "none" if env is None else identity(env),
        "`optim`": args.optim.value,
        **{f"`{name}`": getattr(args, name) for name in ("optim_args", *fixed)},
    }


def describe_dataset(dataset: Any) -> str:
    """By its content, since its path and `datasets`' own fingerprint change while the rows do not."""
    if not isinstance(dataset, Dataset):
        return f"a stream {_digest(first_row(dataset, 'training set'))}"
    stored = dataset.with_format("arrow")  # which leaves out a transform, as that may be random
    if stored.column_names == ["seed"] and stored[0]["seed"].null_count:
        return "new states each step"  # its length follows `max_steps`
    rows = stored.select(range(0, len(stored), len(stored) // _MOST_ROWS + 1), keep_in_memory=True)
    return f"{len(stored):,} rows {_digest([_digest(batch.to_pydict()) for batch in rows.iter(256)])}"


def check_provenance(then: Mapping[str, Any], now: Mapping[str, Any], folder: Path, has_reference: bool) -> None:
    """Whatever the checkpoint did not record passes."""
    changes = [
        f"{name} was `{then[name]}` and is now `{value}`"
        for name, value in now.items()
        if name != "model" and then.get(name, value) != value
    ]
    if "model" in then and not _is_same_base(then["model"], now["model"], folder, has_reference):
        old, new = (f"{each['model']['name']} {each['model']['weights'] or ''}".strip() for each in (then, now))
        changes.insert(0, f"the base model was `{old}` and is now `{new}`")
    if changes:
        raise InputError(
            f"{folder} was saved by a run that differs from this one: {'; '.join(changes)}. Undo that, or set "
            "`resume_with_changes` to true if you mean it."
        )


def _base_model(model: Any) -> dict[str, Any]:
    has_adapter = is_peft_model(model)
    weights = [w for n, w in model.named_parameters() if not (has_adapter and (w.requires_grad or ".ref." in n))]
    is_readable = all(type(w.data) is torch.Tensor and w.numel() and not w.is_meta for w in weights)  # or sharded
    # In bfloat16, so that the precision of loading does not count.
    samples = (w.data.flatten()[:_VALUES_PER_WEIGHT].bfloat16().tolist() for w in weights)
    digest = _digest(list(samples)) if is_readable else None
    return {"name": model.config.name_or_path, "weights": digest, "is_frozen": has_adapter}


def _is_same_base(then: Mapping[str, Any], now: Mapping[str, Any], folder: Path, has_reference: bool) -> bool:
    if then["is_frozen"] != now["is_frozen"]:
        return False
    if then["weights"] and now["weights"] and (now["is_frozen"] or then["weights"] == now["weights"]):
        return then["weights"] == now["weights"]
    # The checkpoint replaces all these weights. They may have been trained in place, or be the checkpoint's own.
    return then["name"] == now["name"] or (not has_reference and Path(now["name"]).resolve() == folder.resolve())


def _digest(value: Any) -> str:
    def shown(other: Any) -> str:
        return other.hex() if isinstance(other, bytes) else type(other).__name__

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=shown).encode()).hexdigest()[:8]
