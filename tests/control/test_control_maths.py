"""RePPO's formulas, against the authors' numbers and against loops written from the definitions."""

import itertools
import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import VECTORS
from torch.testing import assert_close

from trl_ext.control import RePPOConfig
from trl_ext.control.advantages import expected_max, expected_max_gradient, lambda_returns, normalised, reppo_advantages
from trl_ext.control.grid_encoder import GridEncoder
from trl_ext.control.networks import ActorCritic, Task
from trl_ext.control.playing import Transitions
from trl_ext.control.ppo_learner import PPOLearner
from trl_ext.functional import expected_improvement

CASES = {case["name"]: case for case in json.loads((VECTORS / "remax.json").read_text())["cases"]}
SEEDS = st.integers(0, 10**6)


def exact(numbers):
    return torch.tensor(numbers, dtype=torch.float64)


def agree(found, expected):
    assert_close(found, exact(expected), atol=1e-9, rtol=1e-9)


def test_the_kernel_matches_the_authors():
    case = CASES["expected_improvement"]
    for result in case["results"]:
        agree(expected_improvement(*(exact(case[key]) for key in ("R", "pi", "q")), result["m"]), result["ei"])


def test_the_objective_and_its_gradient_match_the_authors():
    case = CASES["expected_max"]
    for result in case["results"]:
        arguments = exact(case["pi"]), exact(case["q"]), result["m"]
        agree(expected_max(*arguments), result["J"])
        agree(expected_max_gradient(*arguments), result["grad_logits"])


def test_advantages_and_their_ablations_match_the_authors():
    case = CASES["reppo_advantage"]
    inputs = exact(case["R"]), torch.tensor(case["action"]), exact(case["pi"]), exact(case["q"])
    for result in case["results"]:
        advantages = reppo_advantages(*inputs, result["m"], result["replace_q"], result["use_baseline"])
        agree(advantages, result["advantage"])
        agree(normalised(advantages), result["normalised"])
    assert {(True, True), (True, False), (False, True)} <= {
        (r["replace_q"], r["use_baseline"]) for r in case["results"]
    }


@settings(max_examples=20)
@given(SEEDS, st.integers(1, 4), st.integers(1, 4))
def test_the_objective_is_the_best_of_m_draws(seed, arms, m):
    torch.manual_seed(seed)
    logits, values = torch.randn(arms).double().requires_grad_(), torch.randint(3, (arms,)).double()
    probs = logits.softmax(0)
    best = sum(
        probs[draws].prod() * values[draws].max() for draws in map(list, itertools.product(range(arms), repeat=m))
    )
    assert_close(expected_max(probs[None], values[None], m)[0], best)
    assert_close(expected_max_gradient(probs[None], values[None], m)[0], torch.autograd.grad(best, logits)[0])


def gae_returns(rewards, values, ends, gamma, lam):
    """Each value plus the discounted sum of the temporal-difference errors up to the episode's end."""
    returns = values[:-1].clone()
    for start, env in itertools.product(*map(range, rewards.shape)):
        for t in range(start, len(rewards)):
            following = 0 if ends[t, env] else values[t + 1, env]
            returns[start, env] += (gamma * lam) ** (t - start) * (rewards[t, env] + gamma * following - values[t, env])
            if ends[t, env]:
                break
    return returns


@settings(max_examples=20)
@given(SEEDS, st.integers(1, 6), st.floats(0, 1), st.floats(0, 1))
def test_lambda_returns_are_sums_of_errors(seed, length, gamma, lam):
    torch.manual_seed(seed)
    inputs = torch.randn(length, 3).double(), torch.randn(length + 1, 3).double(), torch.rand(length, 3) < 0.3
    assert_close(lambda_returns(*inputs, gamma, lam), gae_returns(*inputs, gamma, lam))


@settings(max_examples=12)
@given(SEEDS, st.sampled_from([4, 6, 7]), st.sampled_from([1, 3, 40]), st.sampled_from([0.0, 0.03, 0.5, 1.0]))
def test_both_torsos_are_the_papers_with_its_gradient(seed, channels, count, density):
    torch.manual_seed(seed)
    torso, planes = GridEncoder(channels), torch.rand(count, channels, 10, 10) < density
    boards = (planes * 2 ** torch.arange(channels)[:, None, None]).sum(1).byte()
    pooled = F.avg_pool2d(torso.conv(F.pad(planes.float(), (0, 1, 0, 1))).relu(), 2)
    expected = torso.linear(pooled.movedim(1, -1).reshape(count, 800)).relu()
    direction, weights = torch.randn(count, 64), list(torso.parameters())
    gradients = torch.autograd.grad(expected, weights, direction)
    for found in (torso.by_lookup(boards), torso.by_convolution(boards)):
        assert_close(found, expected)
        assert_close(torch.autograd.grad(found, weights, direction), gradients, atol=1e-4, rtol=1e-4)


def test_the_networks_are_the_papers():
    torch.manual_seed(0)
    network = ActorCritic(Task("minatar", 4, 3), "reppo")
    assert sum(weight.numel() for weight in network.parameters()) == 68_838
    weights = network.torso.linear.weight.detach()
    assert float(weights.var()) == pytest.approx(1 / 800, rel=0.02)
    assert float(weights.abs().max() / weights.std()) == pytest.approx(2 / 0.88, rel=0.02)
    assert not any(weight.any() for name, weight in network.named_parameters() if name.endswith("bias"))

    network = ActorCritic(Task("craftax", 600, 43), "ppo_v")
    for head, outputs, gain in ((network.actor, 43, 0.01), (network.critic, 1, 1)):
        assert [layer.out_features for layer in head[::2]] == [512, 512, 512, outputs]
        assert_close(head[0].weight @ head[0].weight.T, 2 * torch.eye(512))
        assert_close(head[-1].weight @ head[-1].weight.T / gain**2, torch.eye(outputs))


def test_the_defaults_are_the_papers():
    def defaults(names, **options):
        config = RePPOConfig(output_dir="unused", **options)
        return [getattr(config, name) for name in names.split()]

    craftax = "Craftax-Symbolic-v1"
    sizes = "num_updates num_envs rollout_length epochs minibatch_size"
    assert defaults(sizes) == [76, 1024, 128, 3, 1024]
    assert defaults(sizes, env=craftax) == [10**9 // 2**16, 1024, 64, 4, 8192]
    steps = "learning_rate anneal_learning_rate max_grad_norm advantage_policy"
    assert defaults(steps) == [3e-4, False, 0.5, "current"]
    assert defaults(steps, env=craftax) == [2e-4, True, 1, "rollout"]
    shared = "retries lam gamma clip value_clip entropy_bonus"
    assert defaults(shared) == defaults(shared, env=craftax) == [1.2, 0.8, 0.99, 0.2, 0.2, 0]
    assert defaults("eval_interval eval_episodes") == [5, 100]
    for baseline in ("ppo_v", "ppo_q", "rnd"):
        assert defaults("lam", algorithm=baseline) + defaults("lam", algorithm=baseline, env=craftax) == [0.95, 0.8]
    tuned = {"Asterix": [1e-3, 1], "Breakout": [3e-3, 1], "SpaceInvaders": [1e-4, 1], "Freeway": [3e-4, 1.5]}
    assert {game: defaults("rnd_learning_rate rnd_reward_scale", algorithm="rnd", env=game) for game in tuned} == tuned


def improvement(value, probs, rivals):
    """At m = 2: the expected lead over one draw."""
    return sum(p * max(value - rival, 0) for p, rival in zip(probs, rivals, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"retries": 2},
        {"retries": 2, "advantage_policy": "rollout"},
        {"retries": 2, "replace_q": False},
        {"retries": 2, "use_baseline": False},
        {"algorithm": "ppo_q"},
        {"algorithm": "ppo_v", "entropy_bonus": 0.3},
        {"algorithm": "rnd", "rnd_reward_scale": 900.0},
    ],
    ids=str,
)
def test_an_update_follows_the_gradient_of_the_papers_loss(options):
    torch.manual_seed(0)
    sizes = {"num_envs": 3, "rollout_length": 4, "minibatch_size": 12, "epochs": 1}
    config = RePPOConfig(output_dir="unused", env="CartPole-v1", value_clip=0.2, max_grad_norm=0.05, **sizes, **options)
    learner = PPOLearner(config, Task("gymnasium", 5, 3), torch.device("cpu"))
    has_q, is_rnd = config.algorithm in ("reppo", "ppo_q"), config.algorithm == "rnd"
    # Stored outputs far from the network's, so that both clips bite.
    old = Transitions(
        observations=torch.randn(5, 3, 5),
        logps=(torch.randn(5, 3, 3) / 2).log_softmax(-1),
        critic=torch.randn(5, 3, 3 if has_q else 1),
        intrinsic_values=torch.randn(5, 3) if is_rnd else None,
        actions=torch.randint(3, (4, 3)),
        rewards=torch.randn(4, 3),
        ends=torch.rand(4, 3) < 0.3,
        cut_values=torch.zeros(4, 3),
        episode_returns=torch.zeros(0),
    )
    values = (old.logps.exp() * old.critic).sum(-1) if has_q else old.critic[..., 0]
    returns = gae_returns(old.rewards, values, old.ends, 0.99, config.lam)
    if is_rnd:
        following = old.observations[1:]
        errors = ((learner.novelty.predictor(following) - learner.novelty.target(following)) ** 2).mean(-1) * ~old.ends
        curiosity = gae_returns(900 * errors.detach(), old.intrinsic_values, torch.zeros(4, 3), 0.99, config.lam)

    def squared_error(now, before, target):
        return max((now - target) ** 2, (before + (now - before).clamp(-0.2, 0.2) - target) ** 2) / 2

    loss, ratios, advantages = 0, [], []
    for at in itertools.product(range(4), range(3)):
        logps, critic, intrinsic = learner.network(old.observations[at][None])
        logps, action, q, target = logps[0], int(old.actions[at]), old.critic[at].tolist(), float(returns[at])
        advantage = target - float(values[at])
        if config.algorithm == "reppo":
            probs = (logps if config.advantage_policy == "current" else old.logps[at]).exp().tolist()
            rivals = [target if config.replace_q and k == action else q[k] for k in range(3)]
            baseline = sum(p * improvement(value, probs, rivals) for p, value in zip(probs, q, strict=True))
            advantage = improvement(target, probs, rivals) - config.use_baseline * baseline
        if is_rnd:
            advantage += 0.01 * float(curiosity[at] - old.intrinsic_values[at])
            loss += 0.5 * squared_error(intrinsic[0], old.intrinsic_values[at], curiosity[at])
        loss += 0.5 * squared_error(critic[0, action * has_q], q[action * has_q], target)
        loss += config.entropy_bonus * (logps.exp() * logps).sum()
        ratios.append((logps[action] - old.logps[at][action]).exp())
        advantages.append(advantage)
    mean = sum(advantages) / 12
    spread = math.sqrt(sum((advantage - mean) ** 2 for advantage in advantages) / 12)
    for ratio, advantage in zip(ratios, advantages, strict=True):
        loss -= min(ratio * (advantage - mean) / spread, ratio.clamp(0.8, 1.2) * (advantage - mean) / spread)
    weights = list(learner.network.parameters())
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss / 12, weights)])
    gradient *= 0.05 / gradient.norm()
    if is_rnd:
        predictor = list(learner.novelty.predictor.parameters())
        predictor_gradient = torch.autograd.grad(0.01 * errors.sum() / (~old.ends).sum(), predictor)

    before = torch.nn.utils.parameters_to_vector(weights).detach()
    learner.update(old, 0, torch.Generator())
    assert_close(torch.cat([weight.grad.flatten() for weight in weights]), gradient, atol=1e-7, rtol=1e-3)
    adams_first_step = -1e-3 * gradient / (gradient.abs() + 1e-5)
    assert_close(torch.nn.utils.parameters_to_vector(weights) - before, adams_first_step, atol=2e-6, rtol=0)
    if is_rnd:
        assert_close([weight.grad for weight in predictor], list(predictor_gradient), atol=1e-8, rtol=1e-3)
