"""One PPO update, for RePPO and all its baselines. They differ in the critic and the advantage."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trl_ext.control.advantages import lambda_returns, normalised, reppo_advantages
from trl_ext.control.config import RePPOConfig
from trl_ext.control.networks import ActorCritic, Task
from trl_ext.control.novelty import Novelty
from trl_ext.control.playing import Transitions

_VALUE_WEIGHT, _INTRINSIC_WEIGHT, _PREDICTOR_WEIGHT, _PREDICTOR_NORM = 0.5, 0.01, 0.01, 0.5


@dataclass
class Minibatch:
    """A row for each transition, with the network's outputs at the time."""

    observations: Tensor
    actions: Tensor
    logps: Tensor
    critic: Tensor
    returns: Tensor
    intrinsic_values: Tensor | None = None
    intrinsic_returns: Tensor | None = None

    def select(self, rows: Tensor) -> Minibatch:
        return Minibatch(**{name: x.index_select(0, rows) for name, x in vars(self).items() if x is not None})


class PPOLearner(nn.Module):
    def __init__(self, config: RePPOConfig, task: Task, device: torch.device) -> None:
        super().__init__()
        self.config = config
        self.network = ActorCritic(task, config.algorithm).to(device)
        self.optimisers = {"network": _adam(self.network, config.learning_rate)}
        self.novelty = Novelty(task).to(device) if config.algorithm == "rnd" else None
        if self.novelty:
            self.optimisers["predictor"] = _adam(self.novelty.predictor, config.rnd_learning_rate)

    def update(self, rollout: Transitions, index: int, generator: torch.Generator) -> dict[str, float]:
        config, optimiser = self.config, self.optimisers["network"]
        if config.anneal_learning_rate:
            optimiser.param_groups[0]["lr"] = config.learning_rate * (1 - index / config.num_updates)
        batch, losses = self.batch(rollout), []
        for _ in range(config.epochs):
            for rows in self._minibatches(generator):
                terms = self.losses(batch.select(rows))
                loss = terms["policy_loss"] + _VALUE_WEIGHT * terms["value_loss"]
                if config.entropy_bonus:
                    loss = loss - config.entropy_bonus * terms["entropy"]
                _descend(optimiser, loss, config.max_grad_norm)
                losses.append(torch.stack(list(terms.values())).detach())
        metrics = dict(zip(terms, torch.stack(losses).mean(dim=0).tolist(), strict=True))
        if self.novelty:
            metrics["novelty"] = self._train_predictor(self.novelty, rollout, generator)
        return metrics

    @torch.no_grad()
    def batch(self, rollout: Transitions) -> Minibatch:
        gamma, lam = self.config.gamma, self.config.lam
        values = self.network.state_values(rollout.logps, rollout.critic)
        returns = lambda_returns(rollout.rewards + gamma * rollout.cut_values, values, rollout.ends, gamma, lam)
        columns = (rollout.observations[:-1], rollout.actions, rollout.logps[:-1], rollout.critic[:-1], returns)
        batch = Minibatch(*(column.flatten(0, 1) for column in columns))
        if self.novelty is None or rollout.intrinsic_values is None:
            return batch
        errors = torch.stack(list(map(self.novelty, rollout.observations[1:], rollout.ends, strict=True)))
        # Curiosity outlives an episode.
        never = torch.zeros_like(rollout.ends)
        returns = lambda_returns(self.config.rnd_reward_scale * errors, rollout.intrinsic_values, never, gamma, lam)
        return replace(
            batch, intrinsic_values=rollout.intrinsic_values[:-1].flatten(), intrinsic_returns=returns.flatten()
        )

    def losses(self, batch: Minibatch) -> dict[str, Tensor]:
        config, network = self.config, self.network
        logps, critic, intrinsic = network(batch.observations)
        probs = logps.exp()
        advantages = normalised(self._advantages(batch, probs.detach()))
        ratios = (logps - batch.logps).gather(1, batch.actions[:, None]).squeeze(1).exp()
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - config.clip, 1 + config.clip) * advantages)

        taken, before = (network.taken_values(x, batch.actions) for x in (critic, batch.critic))
        value_loss = self._value_loss(taken, before, batch.returns)
        if batch.intrinsic_values is not None and batch.intrinsic_returns is not None:
            value_loss = value_loss + self._value_loss(intrinsic, batch.intrinsic_values, batch.intrinsic_returns)
        return {"policy_loss": -gains.mean(), "value_loss": value_loss, "entropy": -(probs * logps).sum() / len(probs)}

    def state(self) -> dict[str, Tensor]:
        state = dict(self.state_dict())
        for name, optimiser in self.optimisers.items():
            for index, moments in optimiser.state_dict()["state"].items():
                state |= {f"adam/{name}/{index}/{key}": value for key, value in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.load_state_dict({key: value for key, value in state.items() if not key.startswith("adam/")})
        for name, optimiser in self.optimisers.items():
            saved = optimiser.state_dict()
            for key, value in state.items():
                if key.startswith(f"adam/{name}/"):
                    *_, index, moment = key.split("/")
                    saved["state"].setdefault(int(index), {})[moment] = value
            optimiser.load_state_dict(saved)

    def _advantages(self, batch: Minibatch, current_probs: Tensor) -> Tensor:
        config = self.config
        if config.algorithm == "reppo":
            probs = current_probs if config.advantage_policy == "current" else batch.logps.exp()
            return reppo_advantages(
                batch.returns, batch.actions, probs, batch.critic, config.retries, config.replace_q, config.use_baseline
            )
        advantages = batch.returns - self.network.state_values(batch.logps, batch.critic)
        if batch.intrinsic_values is None or batch.intrinsic_returns is None:
            return advantages
        return advantages + _INTRINSIC_WEIGHT * (batch.intrinsic_returns - batch.intrinsic_values)

    def _value_loss(self, values: Tensor, before: Tensor, returns: Tensor) -> Tensor:
        held = before + (values - before).clamp(-self.config.value_clip, self.config.value_clip)
        return torch.maximum((values - returns).square(), (held - returns).square()).mean() / 2

    def _train_predictor(self, novelty: Novelty, rollout: Transitions, generator: torch.Generator) -> float:
        observations, ends, errors = rollout.observations[1:].flatten(0, 1), rollout.ends.flatten(), []
        for rows in self._minibatches(generator):
            error = novelty(observations[rows], ends[rows]).sum() / (~ends[rows]).sum().clamp(min=1)
            _descend(self.optimisers["predictor"], _PREDICTOR_WEIGHT * error, _PREDICTOR_NORM)
            errors.append(error.detach())
        return float(torch.stack(errors).mean())

    def _minibatches(self, generator: torch.Generator) -> Iterator[Tensor]:
        order = torch.randperm(self.config.steps_per_update, generator=generator, device=generator.device)
        return iter(order.split(self.config.minibatch_size))


def _adam(module: nn.Module, rate: float) -> torch.optim.Adam:
    return torch.optim.Adam(module.parameters(), rate, eps=1e-5, fused=True)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> None:
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], max_norm)
    optimiser.step()
