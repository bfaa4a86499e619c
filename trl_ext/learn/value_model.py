"""A copy of the policy with a scalar head, and its optimizer. Every process holds all of it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trl_ext.errors import InputError
from trl_ext.learn.planning import Planner, shared_results
from trl_ext.models.dropout import without_dropout
from trl_ext.models.scoring import Scorer
from trl_ext.processes import Processes
from trl_ext.rollout import Rollout

type Loss = Callable[[Sequence[Rollout], Tensor], Tensor]
"""From a pass's rollouts and their values, `[rollouts, longest completion]`, to that pass's part of the loss."""


class _Network(nn.Module):
    def __init__(self, backbone: Any, width: int, device: torch.device) -> None:
        super().__init__()
        self.base_model, self.config = backbone, backbone.config
        self.head = nn.utils.skip_init(nn.Linear, width, 1, device=device)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)  # so the first advantages are the returns, with no noise from the head

    def forward(self, **inputs: Any) -> Tensor:
        hidden = self.base_model(**inputs, use_cache=False).last_hidden_state[0]
        with torch.autocast(hidden.device.type, enabled=False):
            return self.head(hidden.float().to(self.head.weight.device))[:, 0]


class ValueModel:
    def __init__(
        self, policy: Any, scorer: Scorer, planner: Callable[[], Planner], args: Any, learning_rate: float
    ) -> None:
        """Build it before any engine wraps `policy`. Under LoRA it is a second adapter over the same frozen weights."""
        accelerator = scorer.accelerator
        self._scorer, self._planner, self._max_grad_norm = scorer, planner, args.max_grad_norm or torch.inf
        self._processes = Processes(accelerator.process_index, accelerator.num_processes)
        causal_lm = scorer.causal_lm(policy)
        will_be_sharded = accelerator.distributed_type in ("FSDP", "DEEPSPEED")
        shared = {id(w): w for w in causal_lm.parameters() if not (w.requires_grad or will_be_sharded)}
        backbone = copy.deepcopy(causal_lm.base_model, shared)
        if will_be_sharded:  # only the first process may have loaded the weights
            move = backbone.to_empty if backbone.device.type == "meta" else backbone.to
            move(device=accelerator.device)
            for tensor in [] if self._processes.count == 1 else [*backbone.parameters(), *backbone.buffers()]:
                dist.broadcast(tensor.data, 0)
        elif backbone.device.type == "cpu" and not hasattr(policy, "hf_device_map"):
            backbone.to(accelerator.device)  # under `bf16_full_eval`, transformers moves the policy only later
        if args.gradient_checkpointing:
            # transformers 5.19 has only the second name, which later releases deprecate.
            enable = (
                getattr(backbone, "activation_checkpointing_enable", None) or backbone.gradient_checkpointing_enable
            )
            enable({"use_reentrant": False})
        self.network = _Network(backbone, causal_lm.get_output_embeddings().in_features, accelerator.device).train()
        self._weights = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        betas = args.adam_beta1, args.adam_beta2
        self._optimizer = torch.optim.AdamW(
            self._weights.values(), learning_rate, betas, args.adam_epsilon, args.weight_decay, fused=True
        )

    @torch.no_grad()
    def predict(self, rollouts: Sequence[Rollout]) -> dict[Rollout, Tensor]:
        """The value before each trained token, and 0 on the others."""
        return self._run(rollouts, None)

    @torch.enable_grad()
    def step(self, rollouts: Sequence[Rollout], loss: Loss) -> tuple[dict[Rollout, Tensor], float]:
        """One optimizer step on the summed loss. Returns the values from before it, and the gradient's norm."""
        gradients = list(map(torch.zeros_like, self._weights.values()))  # a process may get no rows
        for weight, gradient in zip(self._weights.values(), gradients, strict=True):
            weight.grad = gradient
        values = self._run(rollouts, loss)
        for gradient in [] if self._processes.count == 1 else gradients:
            dist.all_reduce(gradient)
        norm = nn.utils.clip_grad_norm_(self._weights.values(), self._max_grad_norm)
        if norm.isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()
        return values, float(norm)

    def _run(self, rollouts: Sequence[Rollout], loss: Loss | None) -> dict[Rollout, Tensor]:
        def forward(own: list[Rollout]) -> Tensor:
            if not own:
                return torch.empty(0)
            values = self._scorer.as_rows(self._scorer.forward(self.network, own), own)
            if loss is not None:
                loss(own, values).backward()
            return values

        planner = self._planner()
        with self._scorer.kernels(self.network), self._quiet():
            return shared_results(rollouts, planner.shard(planner.split(rollouts)), forward, self._processes)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """No dropout, but layers that checkpoint their activations do so only in training mode."""
        with without_dropout(self.network):
            for module in self.network.modules():
                module.training = bool(getattr(module, "gradient_checkpointing", False))
            yield

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"weight:{name}": weight.detach() for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            state |= {f"{kind}:{name}": value for kind, value in self._optimizer.state.get(weight, {}).items()}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        by_name: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            kind, name = key.split(":", 1)
            by_name.setdefault(name, {})[kind] = tensor
        if {n: s["weight"].shape for n, s in by_name.items()} != {n: w.shape for n, w in self._weights.items()}:
            raise InputError("The checkpoint's critic has other weights than this run's. Use the same model and LoRA.")
        for name, weight in self._weights.items():
            weight.data.copy_(by_name[name].pop("weight"))
        moments = {index: by_name[name] for index, name in enumerate(self._weights) if by_name[name]}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
