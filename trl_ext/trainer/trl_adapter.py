"""For programs that reach into TRL's own sampling: a `rollout_func`, its tools, or a subclass's overrides."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trl_ext.collect.batch import Batch, Completion, Sampled
from trl_ext.collect.collector import Collector
from trl_ext.collect.episode import Episode
from trl_ext.data.checks import check_text_only, refuse_images
from trl_ext.errors import InputError
from trl_ext.overriding import overridden
from trl_ext.rollout import Rollout
from trl_ext.samplers.protocol import padded_support
from trl_ext.trainer.distributed import let_fsdp_generate

_SAMPLING_METHODS = ("_generate", "_generate_single_turn", "_tokenize_prompts")


def is_overridden(trainer: Any, method: str, base: type = trl.GRPOTrainer) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(base, method)


def trl_sampling_reason(trainer: Any) -> str | None:
    """What needs TRL to sample, in place of our collector."""
    if trainer.rollout_func is not None:
        return "`rollout_func`"
    if trainer.tools or trainer.environment_factories:
        return "`tools` or `environment_factory`"
    return next((f"an override of `{name}`" for name in _SAMPLING_METHODS if is_overridden(trainer, name)), None)


class _Generated(BaseException):
    """Leaves TRL's method once it has sampled. Only that method can set up TRL's environments."""


def sampled_by_trl(trainer: Any, collector: Collector, rows: list[dict[str, Any]], group_size: int) -> Sampled:
    for row in rows:
        check_text_only({name: value for name, value in row.items() if name != "prompt"}, "A row")
    prompts, (prompt_ids, token_ids, masks, replies, logps, supports, extras, images) = _generate(trainer, rows)
    if images is not None:
        refuse_images("A row")
    if trainer.environments is not None:
        extras["environments"] = trainer.environments
    if not trainer.tools:
        replies = trainer._parser.replies(prompt_ids, token_ids, is_chat=not isinstance(prompts[0], str))
    endings = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}
    completions = []
    for index, ids in enumerate(token_ids):
        rollout = Rollout(
            tuple(prompt_ids[index]),
            torch.tensor(ids, dtype=torch.long),
            torch.tensor(masks[index]).bool() if masks else torch.ones(len(ids), dtype=torch.bool),
            math.nan,
            sampler_logps=torch.tensor([math.nan if x is None else float(x) for x in logps[index]]) if logps else None,
            support_ids=torch.from_numpy(padded_support(supports[index])) if supports else None,
        )
        columns = {name: values[index] if isinstance(values, list) else values for name, values in extras.items()}
        row = rows[index] | columns | {"prompt": prompts[index]}
        thinking = trainer._parser.still_thinking(prompt_ids[index], ids)
        is_cut, episode = ids[-1] not in endings, Episode(rows[index])
        completions.append(Completion(row, replies[index], list(ids), rollout, is_cut, thinking, episode))
    return Sampled(collector.problems(rows, prompt_ids, group_size), completions)


def _generate(trainer: Any, rows: list[dict[str, Any]]) -> tuple[Any, ...]:
    """The prompts, and what TRL's `_generate` returns for them."""
    generate = trainer._generate

    def generate_and_leave(prompts: list[Any]) -> None:
        raise _Generated(prompts, generate(prompts))

    let_fsdp_generate(trainer.model, trainer.accelerator)
    try:
        # Our monitors count the tokens and the lengths.
        with (
            metrics_set_aside(trainer, keep=lambda name: not name.startswith(("completions/", "num_tokens"))),
            overridden(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
            overridden(trainer, _generate=generate_and_leave),
        ):
            trl.GRPOTrainer._generate_and_score_completions(trainer, rows)
    except _Generated as generated:
        return generated.args
    raise RuntimeError("TRL's trainer did not call `_generate`.")


@contextmanager
def metrics_set_aside(trainer: Any, keep: Callable[[str], bool]) -> Iterator[None]:
    """Of what TRL logs meanwhile, only some metrics are kept."""
    metrics, logged = trainer._metrics[trainer._mode], defaultdict[str, list[float]](list)
    try:
        with overridden(trainer, _metrics={trainer._mode: logged}):
            yield
    finally:
        for name in filter(keep, logged):
            metrics[name] += logged[name]


def as_trl_batch(batch: Batch, pad_id: int, masks_cut_replies: bool, device: torch.device) -> dict[str, Any]:
    """This process's rows, as TRL's `_generate_and_score_completions` returns them."""
    everyones = batch.rollouts
    rollouts = [everyones[row] for row in batch.own]

    def padded(rows: Sequence[Tensor], value: float = 0, side: str = "right") -> Tensor:
        return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)

    prompts = [torch.tensor(r.prompt_ids) for r in rollouts]
    is_kept = [not (masks_cut_replies and completion.is_cut) for completion in batch.own.values()]
    tensors = {
        "prompt_ids": padded(prompts, pad_id, "left"),
        "prompt_mask": padded(list(map(torch.ones_like, prompts)), side="left"),
        "completion_ids": padded([r.completion_ids for r in rollouts], pad_id),
        "completion_mask": padded([torch.ones_like(r.completion_ids) for r in rollouts])
        * torch.tensor(is_kept)[:, None],
        "advantages": torch.tensor([r.advantage for r in rollouts]),
        "num_items_in_batch": torch.tensor(sum(r.num_actions for r in everyones)),
    }
    if not all(completion.rollout.action_mask.all() for completion in batch.own.values()):
        tensors["tool_mask"] = padded([r.action_mask.long() for r in rollouts], 1)
    if all(r.sampler_logps is not None for r in rollouts):
        tensors["sampling_per_token_logps"] = padded([r.sampler_logps for r in rollouts])  # type: ignore[misc]
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def as_trl_logs(batch: Batch, reward_names: Sequence[str]) -> dict[str, Any]:
    """Every process's rows, where a subclass finds their rewards in TRL."""
    prompts, replies = zip(*batch.gather(lambda each: (each.row["prompt"], each.reply)), strict=True)
    logs = {"prompt": list(prompts), "completion": list(replies), "advantages": [r.advantage for r in batch.rollouts]}
    return logs | {
        "rewards": dict(zip(reward_names, batch.rewards.T.tolist(), strict=True)),
        "extra": defaultdict(list),
    }


def from_trl_batch(tensors: Mapping[str, Any], batch: Batch | None) -> Batch:
    """With the advantages and the masks as a subclass has left them."""
    complaint = InputError(
        "A subclass's `_generate_and_score_completions` may change the advantages and the masks of what its parent "
        "returns, but must keep its rows and their tokens. To add or drop rows, write a plugin."
    )
    if batch is None or len(tensors["advantages"]) != len(batch.own):
        raise complaint
    masks = (tensors["completion_mask"] * tensors.get("tool_mask", 1)).bool().cpu()
    changes = []
    for completion, ids, mask, advantage in zip(
        batch.own.values(), tensors["completion_ids"].cpu(), masks, tensors["advantages"].cpu(), strict=True
    ):
        length = len(completion.rollout.completion_ids)
        if not torch.equal(ids[:length], completion.rollout.completion_ids):
            raise complaint
        changes.append({"action_mask": mask[:length].clone(), "advantage": float(advantage)})
    everyones = iter(batch.processes.gather(changes))
    groups = [replace(g, rollouts=tuple(replace(r, **next(everyones)) for r in g.rollouts)) for g in batch.groups]
    return replace(batch, groups=groups)
