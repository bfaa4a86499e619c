"""The JAX environments. Compiling them is most of the time here, so tests share one batch size."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from trl_ext.cli import main
from trl_ext.control import RePPOConfig, load_policy, train_reppo
from trl_ext.control.envs import make_envs
from trl_ext.control.grid_encoder import unpack
from trl_ext.control.jax_envs import JaxEnvs, JaxGame
from trl_ext.control.networks import Task
from trl_ext.control.ppo_learner import PPOLearner

COUNT = 64
SMALL = {"num_envs": COUNT, "eval_episodes": COUNT, "rollout_length": 8, "minibatch_size": 256, "max_eval_steps": 30}
on_request = pytest.mark.skipif(
    not os.environ.get("TRL_EXT_TEST_CRAFTAX"), reason="compiles for minutes: set TRL_EXT_TEST_CRAFTAX=1"
)


def envs_of(game):
    return make_envs(RePPOConfig(output_dir="unused", env=game), COUNT)


@pytest.mark.parametrize(
    ("game", "channels", "actions"), [("Breakout", 4, 3), ("Asterix", 4, 5), ("Freeway", 7, 3), ("SpaceInvaders", 6, 4)]
)
def test_games_have_minimal_actions_and_only_freeway_has_a_time_limit(game, channels, actions):
    envs = envs_of(game)
    assert (envs.task.inputs, envs.task.actions) == (channels, actions)
    players = unpack(envs.reset(0), channels)[..., 0]
    assert players.sum((1, 2)).tolist() == [1] * COUNT
    state = envs.state()
    [clock] = [name for name in state if name.endswith(".time")]
    envs.restore(state | {clock: state[clock] + 2498})
    ends = [envs.step(torch.zeros(COUNT)).ends.unique().tolist() for _ in range(3)]
    assert ends == [[False], [game == "Freeway"], [False]]


def test_one_action_in_ten_sticks_and_a_new_episode_forgets_it():
    envs = envs_of("Breakout")
    boards, stuck, first_moves = envs.reset(0), [], []
    moved, is_new = torch.zeros(COUNT), torch.ones(COUNT, dtype=torch.bool)
    for _ in range(150):
        before = (boards[:, 9] & 1).argmax(1)
        wanted = torch.where(before > 4, -1, 1)
        step = envs.step(torch.where(wanted < 0, 1, 2))
        boards = step.observations
        move = (boards[:, 9] & 1).argmax(1) - before
        assert ((move == wanted) | (move == moved) | step.ends | (before % 9 == 0)).all()  # walls stop it
        stuck.append((move != wanted)[(moved != wanted) & ~step.ends])
        first_moves.append(move[is_new])
        moved, is_new = move * ~step.ends, step.ends
    assert float(torch.cat(stuck).float().mean()) == pytest.approx(0.1, abs=0.012)
    assert torch.cat(first_moves).unique().tolist() == [0, 1]


def test_ended_episodes_take_the_spare_worlds_in_turn():
    # A world is a random number, and action 1 ends it.
    game = JaxGame(
        Task("craftax", 1, 2),
        reset=jax.random.uniform,
        step=lambda key, world, action: (world, action, action),
        observe=lambda world: world,
        envs_per_reset=4,
    )
    envs, ends = JaxEnvs(game, 8), torch.tensor([0, 1, 0, 1, 0, 0, 0, 1]).bool()
    before, after = envs.reset(0), envs.step(ends).observations
    assert torch.equal(torch.isin(after, before), ~ends)
    assert torch.equal(after[~ends], before[~ends])
    assert after[1] == after[7] != after[3]


@pytest.mark.parametrize("options", [{}, {"algorithm": "rnd", "anneal_learning_rate": True}], ids=["reppo", "rnd"])
def test_an_interrupted_run_resumes_exactly(options, monkeypatch, capsys):
    settings = SMALL | options | {"total_steps": 4 * 512, "save_interval": 2}
    whole = train_reppo(RePPOConfig(output_dir="whole", **settings))
    command = ["reppo", "--output_dir", "cut", *(f"--{name}={value}" for name, value in settings.items())]
    update = PPOLearner.update

    def interrupted(self, rollout, index, generator):
        if index == 3:
            raise KeyboardInterrupt
        return update(self, rollout, index, generator)

    with monkeypatch.context() as patch:
        patch.setattr(PPOLearner, "update", interrupted)
        with pytest.raises(SystemExit, match="130"):
            main(command)
    assert "--resume" in capsys.readouterr().err
    assert Path("cut/results.json").read_text().count('"step"') == 2
    resumed = train_reppo(RePPOConfig(output_dir="cut", resume=True, **settings))
    for expected, found in zip(whole["log_history"], resumed["log_history"], strict=True):
        assert found | {"seconds": 0} == expected | {"seconds": 0}
    assert Path("cut/policy.safetensors").read_bytes() == Path("whole/policy.safetensors").read_bytes()

    policy, board = load_policy("cut"), envs_of("Breakout").reset(0)[:1]
    expected = policy.network(board)[0][0].exp().detach()
    np.testing.assert_allclose(policy.probabilities(unpack(board, 4)[0].numpy()), expected, rtol=1e-5)


@on_request
def test_craftax_trains_and_resumes():
    sizes = {"num_envs": 16, "rollout_length": 8, "minibatch_size": 64, "eval_episodes": 16, "max_eval_steps": 5}
    settings = {"env": "Craftax-Symbolic-v1", "anneal_learning_rate": False, "eval_interval": 1, **sizes}
    whole = train_reppo(RePPOConfig(output_dir="whole", total_steps=256, **settings))["log_history"]
    train_reppo(RePPOConfig(output_dir="cut", total_steps=128, **settings))
    resumed = train_reppo(RePPOConfig(output_dir="cut", total_steps=256, resume=True, **settings))["log_history"]
    assert resumed[-1] | {"seconds": 0} == whole[-1] | {"seconds": 0}
    assert whole[0]["entropy"] == pytest.approx(np.log(43), abs=0.05)
    assert load_policy("cut").probabilities(np.zeros(8268)).shape == (43,)
