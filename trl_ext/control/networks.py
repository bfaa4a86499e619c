"""The actor and its critics."""

import math
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn

from trl_ext.control.grid_encoder import WIDTH, GridEncoder

_HIDDEN = {"minatar": (64, 64), "craftax": (512, 512, 512), "gymnasium": (64, 64)}
_STD_OF_TRUNCATED_NORMAL = 0.87962566103423978  # a standard normal's, cut at ±2


@dataclass(frozen=True)
class Task:
    """What a network must know of an environment. `inputs` counts a MinAtar board's channels, or a vector's entries."""

    family: str
    inputs: int
    actions: int
    sees_image: bool = False
    """Whether each observation is one array of bytes, which the network takes scaled to [0, 1]."""


class ActorCritic(nn.Module):
    """On MinAtar the heads share a torso. Elsewhere each reads the observation."""

    def __init__(self, task: Task, algorithm: str) -> None:
        super().__init__()
        self.task, self.algorithm = task, algorithm
        self.has_q_critic = algorithm in ("reppo", "ppo_q")
        is_grid = task.family == "minatar"
        self.torso = GridEncoder(task.inputs) if is_grid else nn.Identity()
        sizes = [WIDTH if is_grid else task.inputs, *_HIDDEN[task.family]]
        self.actor = perceptron([*sizes, task.actions], nn.Tanh)
        self.critic = perceptron([*sizes, task.actions if self.has_q_critic else 1], nn.Tanh)
        self.intrinsic_critic = perceptron([*sizes, 1], nn.Tanh) if algorithm == "rnd" else None
        if is_grid:
            self.apply(lecun_normal)
            return
        for head in filter(None, (self.actor, self.critic, self.intrinsic_critic)):
            *hidden, last = (layer for layer in head if isinstance(layer, nn.Linear))
            for layer in hidden:
                _orthogonal(layer, math.sqrt(2))
            _orthogonal(last, 0.01 if head is self.actor or self.has_q_critic else 1.0)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Log-probabilities `[B, K]`, the critic's `[B, K]` or `[B, 1]`, and RND's intrinsic values `[B]`."""
        features = self.torso(observations)
        intrinsic = self.intrinsic_critic(features).squeeze(1) if self.intrinsic_critic else None
        return self.actor(features).log_softmax(dim=1), self.critic(features), intrinsic

    def logits(self, observations: Tensor) -> Tensor:
        return self.actor(self.torso(observations))

    def state_values(self, logps: Tensor, critic: Tensor) -> Tensor:
        return (logps.exp() * critic).sum(dim=-1) if self.has_q_critic else critic.squeeze(-1)

    def taken_values(self, critic: Tensor, actions: Tensor) -> Tensor:
        """The outputs that the returns train."""
        return (critic.gather(1, actions[:, None]) if self.has_q_critic else critic).squeeze(1)


def perceptron(sizes: list[int], activation: type[nn.Module]) -> nn.Sequential:
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def lecun_normal(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        std = layer.weight[0].numel() ** -0.5 / _STD_OF_TRUNCATED_NORMAL
        nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(layer.bias)


def _orthogonal(layer: nn.Linear, gain: float) -> None:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
