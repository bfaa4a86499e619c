"""The filter, the critic and their mathematics."""

import copy
import statistics
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from formula import assert_follows_objective, gradient, with_weights
from harness import problems, relative_error, train, vectors
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from small_envs import Digits, action_logps, action_outputs, build, play, rollouts_of
from tiny_models import load_model

from trl_ext import (
    Critic,
    ExpectedImprovement,
    Group,
    InputError,
    Problem,
    Replay,
    Rollout,
    StarPOConfig,
    StarPOTrainer,
    VarianceFilter,
    training_states,
)
from trl_ext.envs import Bandit
from trl_ext.functional import bilevel_gae, gae, whitened

VECTORS = vectors("starpo")
STARPO = {"config_class": StarPOConfig, "trainer_class": StarPOTrainer}


def kept(rewards, **settings):
    row = (0,), torch.tensor([0]), torch.tensor([True])
    groups = [Group(Problem({}, (0,)), tuple(Rollout(*row, reward) for reward in group)) for group in rewards]
    plugin = VarianceFilter(**settings)
    plugin.run = SimpleNamespace(log=lambda *_: None)
    return [groups.index(group) for group in plugin.screen(groups)]


@pytest.mark.parametrize("case", VECTORS["filter_cases"], ids=lambda case: case["name"])
def test_the_filters_match_the_vectors(case):
    assert kept(case["rewards"], top_p=case["top_p"]) == case["expected"]["top_p_variance"]
    first = list(range(max(int(case["keep_fraction"] * len(case["rewards"])), 1)))
    assert kept(case["rewards"], keep_fraction=case["keep_fraction"]) == case["expected"].get("top_fraction", first)


@given(
    rewards=st.lists(st.lists(st.integers(-8, 8), min_size=4, max_size=4), min_size=1, max_size=9),
    shift=st.integers(-64, 64),
    scale=st.sampled_from([2**-30, 0.5, 2**20]),
    settings=st.sampled_from([{}, {"keep_fraction": 0.7}, {"top_p": 0.55}, {"top_p": 1}]),
)
def test_selection_ignores_shift_and_scale(rewards, shift, scale, settings):
    moved = [[(reward + shift) * scale for reward in group] for group in rewards]
    variances = [[statistics.variance(rewards[i]) for i in kept(each, **settings)] for each in (rewards, moved)]
    assert sorted(variances[0]) == sorted(variances[1])


def test_rounding_is_no_spread_and_fractions_round_down_exactly():
    assert kept([[0.3, 0.30000004], [float("nan"), 1.0]], top_p=0.9) == []
    assert kept([[float("nan")] * 2, [1.0, 1.0]]) == [1]
    assert len(kept([[0, n] for n in range(100)], keep_fraction=0.29)) == 29


@pytest.mark.parametrize("case", VECTORS["gae_cases"] + VECTORS["bilevel_cases"])
def test_gae_matches_the_vectors(case):
    rewards, values, mask = (torch.tensor(case[name]) for name in ("rewards", "values", "mask"))
    if "turn_end" in case:
        ends = torch.tensor(case["turn_end"])
        raw, returns = bilevel_gae(rewards, values, mask, ends, case["gamma"], case["lam"], case["turn_gamma"])
    else:
        raw, returns = gae(rewards, values, mask, case["gamma"], case["lam"])
    for name, actual in {"raw_advantages": raw, "returns": returns, "advantages": whitened(raw, mask)}.items():
        torch.testing.assert_close(actual, torch.tensor(case["expected"][name]), atol=1e-5, rtol=0)


@given(mask=st.lists(st.booleans(), min_size=1, max_size=40).filter(any), gamma=st.floats(0, 1), lam=st.floats(0, 1))
def test_gae_properties(mask, gamma, lam):
    mask = torch.tensor([mask])
    rewards, values = torch.randn(2, *mask.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ends = mask & (mask.cumsum(1) == mask.sum())
    without_observations = gae(rewards[mask][None], values[mask][None], mask[mask][None], gamma, lam)[0][0]
    torch.testing.assert_close(
        gae(rewards, values.masked_fill(~mask, torch.nan), mask, gamma, lam)[0][mask], without_observations
    )
    torch.testing.assert_close(gae(rewards * ends, values, mask, 1, 1)[0], (rewards[ends] - values) * mask)
    one_turn = bilevel_gae(rewards * ends, values, mask, ends, gamma, lam, 0.9)
    torch.testing.assert_close(one_turn, gae(rewards * ends, values, mask, gamma, lam))


def looped_gae(rewards, values, gamma, lam):
    advantages, advantage, following = [], 0.0, 0.0
    for reward, value in reversed(list(zip(rewards, values, strict=True))):
        advantage = reward + gamma * following - value + gamma * lam * advantage
        advantages.insert(0, advantage)
        following = value
    return advantages


def raw_advantages(rollout, values, args):
    values = values.tolist()
    if not args.gae_bilevel:
        return looped_gae([0] * (len(values) - 1) + [rollout.reward], values, args.gae_gamma, args.gae_lambda)
    at = rollout.action_mask.nonzero()[:, 0].tolist()
    ends = [i for i, position in enumerate(at) if position + 1 not in at]
    rewards = [float(rollout.turn_rewards[at[i]]) for i in ends]
    by_turn = looped_gae(rewards, [values[i] for i in ends], args.gae_turn_gamma, args.gae_lambda)
    advantages = []
    for end, advantage in zip(ends, by_turn, strict=True):
        turn = values[len(advantages) : end + 1]
        advantages += looped_gae([0] * (len(turn) - 1) + [advantage + turn[-1]], turn, args.gae_gamma, args.gae_lambda)
    return advantages


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"entropy_coef": 0.1, "gradient_checkpointing": True}),
        ("llama", {"gae_gamma": 0.9, "gae_lambda": 0.8, "num_iterations": 3, "critic_value_clip": 0.02}),
        ("llama", {"gae_bilevel": True, "gae_lambda": 0.9, "max_tokens_per_pass": 30}),
        ("lfm2", {}),
    ],
    ids=str,
)
def test_starpo_s_follows_its_objective(tiny, architecture, options):
    """Beside a plain PPO, with its own critic and optimizer."""
    iterations = options.get("num_iterations", 1)
    settings = {"filter_keep_fraction": 0.5, "critic_learning_rate": 2e-3, "adam_epsilon": 1e-3}
    run = play(tiny(architecture), **STARPO, **settings, **options, max_steps=3 * iterations)
    args, policy = run.trainer.args, load_model(tiny(architecture))
    backbone, head = copy.deepcopy(policy.base_model), torch.nn.Linear(32, 1)
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], lr=2e-3, eps=1e-3)

    def values_of(rollout):
        output, at = action_outputs(backbone, rollout)
        return head(output.last_hidden_state[0, at])[:, 0]

    for generation, groups in enumerate(run.spy.generated):
        rollouts = rollouts_of(sorted(groups, key=lambda g: statistics.stdev(r.reward for r in g.rollouts))[2:])
        with torch.no_grad():
            old_values = [values_of(r) for r in rollouts]
            with_weights(policy, run.weights[generation * iterations])
            old_logps = torch.cat([action_logps(policy, r)[0] for r in rollouts])
        raw = torch.tensor([a for r, v in zip(rollouts, old_values, strict=True) for a in raw_advantages(r, v, args)])
        advantages, old = (raw - raw.mean()) / (raw.var() + 1e-8).sqrt(), torch.cat(old_values)

        for step in range(generation * iterations, (generation + 1) * iterations):
            values, clip = torch.cat([values_of(r) for r in rollouts]), args.critic_value_clip
            errors = values - (raw + old), old + (values - old).clamp(-clip, clip) - (raw + old)
            optimizer.zero_grad()
            (torch.maximum(*map(torch.square, errors)).mean() / 2).backward()
            optimizer.step()

            with_weights(policy, run.weights[step])
            logps, entropies = map(torch.cat, zip(*(action_logps(policy, r) for r in rollouts), strict=True))
            ratio = (logps - old_logps).exp()
            losses = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
            expected = gradient(policy, (losses - args.entropy_coef * entropies).mean())
            assert relative_error(run.gradients[step], expected) < 1e-3, f"step {step}"
    assert old.std() > 0.01, "the critic must matter"


def test_the_filter_on_single_turn_data(tiny):
    def spread(group):
        return statistics.stdev(row.reward for row in group)

    run = train(tiny(), plugins=[VarianceFilter(0.5)])
    spreads = sorted(spread(run.batches[0][start : start + 4]) for start in range(0, 16, 4))
    assert_follows_objective(run, load_model(tiny()), keep=lambda group: spread(group) >= spreads[2])
    everything, plain = train(tiny(), plugins=[VarianceFilter(1)]), train(tiny())
    assert relative_error(everything.gradients[0], plain.gradients[0]) == 0


def test_the_critic_on_single_turn_data_learns_the_rewards(tiny, caplog):
    options = {"max_steps": 25, "critic_learning_rate": 3e-3, "filter_keep_fraction": 1, "max_turns": 2}
    run = train(tiny(), **STARPO, **options, dataset=problems(flat=[True] * 4), learning_rate=0.0)
    assert run.logs[0]["critic/loss"] == pytest.approx(0.5**2 / 2)
    assert run.logs[-1]["critic/value"] == pytest.approx(0.5, abs=0.1)
    assert "`max_turns` has no effect without `env`" in caplog.text


def test_dropped_groups_reach_no_model(tiny):
    run = build(tiny(), **STARPO, filter_keep_fraction=0.25, beta=0.1)
    seen = []
    [critic] = [plugin for plugin in run.trainer.plugins if isinstance(plugin, Critic)]
    for model in (critic.model.network.base_model, run.trainer.ref_model):
        model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    run.trainer.train()
    [group] = run.spy.trained[0]
    once = len(group.problem.prompt_ids) + sum(r.trained_length - 1 for r in group.rollouts)
    assert seen == [once, once]
    assert run.logs[0]["tokens/forwarded"] == 2 * once  # the reference and the update


def test_an_empty_selection_leaves_the_weights_alone(tiny):
    rewards = iter([n % 4 for n in range(16)] + [1] * 32)
    options = {"optim": "adamw_torch", "weight_decay": 0.1, "score": lambda *_: next(rewards), "max_steps": 3}
    run = train(tiny(), **STARPO, **options, filter_top_p=0.9)
    assert [log["filter/kept"] for log in run.logs] == [1, 0, 0]
    assert relative_error(run.weights[1], run.weights[0]) > 0
    assert relative_error(run.weights[2], run.weights[1]) == 0


def test_a_lora_critic_shares_the_frozen_weights_and_trains_its_own_adapter(tiny):
    lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    run = play(tiny(), **STARPO, peft_config=lora, max_steps=3, critic_learning_rate=1e-2, learning_rate=0.0)
    [critic] = [plugin for plugin in run.trainer.plugins if isinstance(plugin, Critic)]
    policy_weights = {id(weight) for weight in run.trainer.model.parameters()}
    for name, weight in critic.model.network.named_parameters():
        assert (id(weight) in policy_weights) != ("lora" in name or name.startswith("head"))
        assert "lora_B" not in name or weight.any()
    assert relative_error(run.weights[2], run.weights[0]) == 0


def test_replayed_rows_get_the_critics_advantages_and_do_not_train_it(tiny):
    def run(*plugins):
        options = {"train_dataset": training_states(4), "filter_keep_fraction": 1, "critic_learning_rate": 1e-2}
        return play(tiny(), **STARPO, **options, plugins=plugins, max_steps=3)

    plain, silent, replaying = run(), run(Replay(weight=0)), run(Replay())
    assert relative_error(silent.gradients[2], plain.gradients[2]) < 1e-4
    assert relative_error(replaying.gradients[1], plain.gradients[1]) > 0.1


class Password:
    """Pays only at the end, and only if the first reply repeats the digit shown and the second is the next one."""

    def reset(self, *, seed=None, options=None):
        self.wanted = [str(seed % 2), str(seed % 2 + 2)]
        self.replies = []
        return self.wanted[0], {}

    def step(self, reply):
        self.replies.append(reply)
        if len(self.replies) == 1:
            return "+", 0.0, False, False, {}
        success = self.replies == self.wanted
        return "", float(success), True, False, {"success": success}


@pytest.mark.parametrize("use_critic", [False, True])
def test_a_tiny_model_learns_a_task_that_pays_only_at_the_end(tiny, use_critic):
    options = {"num_generations": 32, "per_device_train_batch_size": 128, "gradient_accumulation_steps": 1}
    options |= {"optim": "adamw_torch", "learning_rate": 2e-3, "max_turn_length": 1, "filter_keep_fraction": 0.5}
    options |= {"use_critic": use_critic, "env_threads": False, "per_device_eval_batch_size": 64, "temperature": 1.0}
    options |= {"critic_learning_rate": 1e-3} if use_critic else {}
    run = build(tiny(alphabet="0123+", initializer_range=0.05), Password, **STARPO, **options, max_steps=80)
    before = run.trainer.evaluate()["eval_episodes/success"]
    run.trainer.train()
    assert before < 0.1
    assert run.trainer.evaluate()["eval_episodes/success"] > 0.9


class Arms:
    """A sure 0.15 for the reply `0`, and a chance of 1 for the reply `1`."""

    def __init__(self, chance):
        self.game = Bandit(names=("0", "1"), risky_probability=chance)

    def reset(self, *, seed=None, options=None):
        return "=", self.game.reset(seed=seed, options=options)[1]

    def step(self, reply):
        return self.game.step(reply) if reply in ("0", "1") else ("", -0.1, True, False, {})


@pytest.mark.parametrize(("chance", "better"), [(0.1, "0"), (0.25, "1")])
def test_the_defaults_learn_the_better_arm_of_a_bandit(tiny, chance, better):
    options = {"num_generations": 8, "per_device_train_batch_size": 128, "gradient_accumulation_steps": 1}
    options |= {"optim": "adamw_torch", "learning_rate": 3e-3, "temperature": 1.0, "max_steps": 30}
    options |= {"max_turn_length": 1, "env_threads": False, "diagnostics_steps": 0}
    run = play(tiny(alphabet="01=", initializer_range=0.02), partial(Arms, chance), **STARPO, **options)
    picks = [run.trainer.processing_class.decode(r.completion_ids[0]) for r in rollouts_of(run.spy.generated[-1])]
    assert picks.count(better) / len(picks) > 0.65


def test_a_filter_with_nothing_to_choose_from_says_so(tiny, caplog):
    build(tiny(), **STARPO, gradient_accumulation_steps=1)
    build(tiny(), **STARPO, filter_keep_fraction=0.25)
    assert "drops nothing" not in caplog.text
    build(tiny(), **STARPO, filter_keep_fraction=0.25, gradient_accumulation_steps=1)
    assert "drops nothing" in caplog.text


def test_the_config_has_the_papers_settings_but_for_the_filter():
    config = StarPOConfig(use_cpu=True, num_initial_states=8, num_generations=16)
    assert (config.epsilon, config.epsilon_high, config.beta, config.max_turns) == (0.2, 0.28, 0, 5)
    assert (config.generation_batch_size, config.gradient_accumulation_steps) == (128, 16)
    assert config.make_plugins() == [VarianceFilter(1), Critic(1e-5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter_keep_fraction": 0}, "`filter_keep_fraction` is 0"),
        ({"filter_top_p": 90}, "`filter_top_p` is 90"),
        ({"filter_top_p": 0.9, "filter_keep_fraction": 0.5}, "not both"),
        ({"gae_turn_gamma": 0.5}, "belongs to bi-level GAE"),
        ({"importance_sampling_level": "sequence"}, "Critic cannot be combined"),
        ({"plugins": [ExpectedImprovement()]}, "Only one plugin may `estimate`"),
        ({"num_initial_states": 4, "steps_per_generation": 2}, "`num_initial_states` sets"),
    ],
)
def test_bad_settings(tiny, options, message):
    with pytest.raises(InputError, match=message):
        build(tiny(), Digits, **STARPO, **options)
