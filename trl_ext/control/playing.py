"""Rollouts for training, and greedy episodes for evaluation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trl_ext.control.envs import Envs
from trl_ext.control.networks import ActorCritic


@dataclass
class Transitions:
    """T steps of N environments. The network's outputs also cover the observation after the last step."""

    observations: Tensor  # [T + 1, N, ...]
    logps: Tensor  # [T + 1, N, K]
    critic: Tensor  # [T + 1, N, K or 1]
    intrinsic_values: Tensor | None  # [T + 1, N]
    actions: Tensor  # [T, N]
    rewards: Tensor  # [T, N]
    ends: Tensor  # [T, N]
    cut_values: Tensor  # [T, N]: the value of the last state of an episode that was cut short, and otherwise 0
    episode_returns: Tensor  # of the episodes that ended


class Player:
    """Carries episodes on from one rollout to the next."""

    def __init__(self, envs: Envs, seed: int, device: torch.device) -> None:
        self.envs, self.device = envs, device
        self.observations = envs.reset(seed).to(device)
        self.scores = torch.zeros(len(self.observations), device=device)

    @torch.no_grad()
    def roll_out(self, network: ActorCritic, length: int, generator: torch.Generator) -> Transitions:
        observations = self.observations.new_empty(length + 1, *self.observations.shape)
        observations[0] = self.observations
        cut_values = self.scores.new_zeros(length, len(self.scores))
        outputs, steps = [network(observations[0])], []
        for t in range(length):
            actions = torch.multinomial(outputs[-1][0].exp(), 1, generator=generator).squeeze(1)
            step = self.envs.step(actions)
            observations[t + 1] = step.observations
            outputs.append(network(observations[t + 1]))
            if step.cut_short:
                rows, last = (x.to(self.device) for x in step.cut_short)
                cut_values[t, rows] = network.state_values(*network(last)[:2])
            reward, end = step.rewards.to(self.device), step.ends.to(self.device)
            scores = self.scores + reward
            self.scores = scores * ~end
            steps.append((actions, reward, end, scores))
        self.observations = observations[-1].clone()

        logps, critic, intrinsic = zip(*outputs, strict=True)
        actions, rewards, ends, scores = map(torch.stack, zip(*steps, strict=True))
        return Transitions(
            observations=observations,
            logps=torch.stack(logps),
            critic=torch.stack(critic),
            intrinsic_values=torch.stack(intrinsic) if network.intrinsic_critic else None,
            actions=actions,
            rewards=rewards,
            ends=ends,
            cut_values=cut_values,
            episode_returns=scores[ends],
        )

    def state(self) -> dict[str, Tensor]:
        envs = self.envs.state()
        return {**envs, "observations": self.observations, "scores": self.scores} if envs else {}

    def restore(self, state: dict[str, Tensor]) -> None:
        if state:
            self.envs.restore(state)
            self.observations, self.scores = state["observations"].to(self.device), state["scores"].to(self.device)


@torch.no_grad()
def evaluate(network: ActorCritic, envs: Envs, seed: int, max_steps: int, device: torch.device) -> dict[str, float]:
    """Each environment plays one episode, always with the likeliest action."""
    observations = envs.reset(seed).to(device)
    scores = torch.zeros(len(observations), device=device)
    playing = torch.ones_like(scores, dtype=torch.bool)
    actions = torch.zeros_like(scores, dtype=torch.long)
    for _ in range(max_steps):
        # A few episodes can far outlast the rest.
        [rows] = playing.nonzero(as_tuple=True)
        if not len(rows):
            break
        step = envs.step(actions.index_put((rows,), network.logits(observations[rows]).argmax(dim=1)))
        observations = step.observations.to(device)
        scores += step.rewards.to(device) * playing
        playing &= ~step.ends.to(device)
    return {"eval_return": float(scores.mean()), "eval_capped": float(playing.float().mean())}
