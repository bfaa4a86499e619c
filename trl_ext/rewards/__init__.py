"""Reward functions with TRL's signature."""

from trl_ext.rewards.maths import math_reward

__all__ = ["math_reward"]
