"""`trl-ext reppo` and `train_reppo` on Gymnasium environments."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from filelock import FileLock
from paths import FIXTURES
from safetensors.torch import save_file

from trl_ext.cli import main
from trl_ext.control import RePPOConfig, load_policy, train_reppo
from trl_ext.control.gymnasium_envs import as_vector
from trl_ext.errors import InputError
from trl_ext.plots import figures, plot

SMALL = {"env": "Cue-v0", "num_envs": 4, "rollout_length": 16, "minibatch_size": 32, "eval_episodes": 8}


class Cue(gym.Env):
    """Pays for repeating the number shown. The actions count from 5. An episode has `length` steps."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(3, start=5)

    def __init__(self, length=4, prize=1.0, wage=0.0):
        self.length, self.prize, self.wage = length, prize, wage

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(3))
        return self.cue, {}

    def step(self, action):
        assert action in self.action_space
        reward = self.wage + self.prize * (action - 5 == self.cue)
        self.time, self.cue = self.time + 1, int(self.np_random.integers(3))
        return self.cue, reward, self.time == self.length, False, {}


gym.register("Cue-v0", Cue, disable_env_checker=True)


def train(output_dir="run", total_steps=128, **options):
    return train_reppo(RePPOConfig(output_dir=output_dir, total_steps=total_steps, **SMALL | options))


def curve(results):
    return [{name: value for name, value in log.items() if name != "seconds"} for log in results["log_history"]]


@pytest.mark.parametrize(
    ("flags", "label"),
    [
        ("", "RePPO (m = 1.2)"),
        ("--retries 0.8 --replace_q false", "RePPO (m = 0.8, no Q-replacement)"),
        ("--algorithm ppo_v --entropy_bonus 0.01", "PPO-V (entropy 0.01)"),
        ("--algorithm ppo_q --lam 0.5", "PPO-Q (λ = 0.5)"),
        ("--algorithm rnd", "RND"),
    ],
)
def test_every_algorithm_learns_from_the_command_line(flags, label, capsys):
    small = [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]
    main(["reppo", *small, *f"--total_steps 530 --eval_interval 5 --gamma 0.5 --output_dir run {flags}".split()])
    results = json.loads(Path("run/results.json").read_text(encoding="utf-8"))
    header = {"format": "trl-ext-control", "version": 1, "label": label, "task": "Cue-v0", "seed": 0}
    assert header.items() <= results.items()
    history = results["log_history"]
    assert [log["step"] for log in history] == list(range(64, 513, 64))
    assert [log["step"] for log in history if "eval_return" in log] == [320, 512]
    assert history[-1]["return"] > history[0]["return"] + 0.5
    assert history[-1]["entropy"] < history[0]["entropy"] < np.log(3)
    assert (history[-1]["eval_return"], history[-1]["eval_capped"]) == (4, 0)
    assert [load_policy("run").act(cue, Cue.observation_space) for cue in range(3)] == [0, 1, 2]
    shown = capsys.readouterr()
    assert "eval_return 4" in shown.out
    assert "100%" in shown.err


def test_a_seed_fixes_the_run_and_evaluation_does_not_disturb_it():
    state = torch.get_rng_state()
    first = curve(train("a", eval_episodes=0))
    assert torch.equal(state, torch.get_rng_state())
    evaluated = curve(train("b", eval_interval=1))
    assert [{name: log[name] for name in first[0]} for log in evaluated] == first
    assert curve(train("c", eval_episodes=0, seed=1)) != first


def test_numpys_numbers_give_the_same_saved_run():
    found = train("numpy", seed=np.int64(1), retries=np.float32(1.5), minibatch_size=np.int64(32))
    assert curve(found) == curve(train("plain", seed=1, retries=1.5))
    assert json.loads(Path("numpy/results.json").read_text())["config"]["retries"] == 1.5


def test_a_copied_config_gets_its_own_label_and_a_resumed_run_keeps_its():
    base = RePPOConfig(output_dir="copy", total_steps=64, **SMALL)
    assert train_reppo(replace(base, retries=2))["label"] == "RePPO (m = 2)"
    train(label="mine")
    assert train(resume=True)["label"] == "mine"
    assert train(resume=True, label="renamed")["label"] == "renamed"


def test_an_episodes_return_adds_up_across_updates():
    history = train(total_steps=192, env_kwargs={"length": 20, "prize": 0, "wage": 0.5})["log_history"]
    assert [(log["episodes"], log.get("return")) for log in history] == [(0, None), (4, 10), (4, 10)]


def test_endless_episodes_are_capped_in_evaluation():
    [log] = train(total_steps=64, env_kwargs={"length": -1, "prize": 0, "wage": 1}, max_eval_steps=7)["log_history"]
    assert (log["eval_return"], log["eval_capped"], log["episodes"]) == (7, 1, 0)
    assert "return" not in log


@pytest.mark.parametrize(("ending", "value"), [({"length": 1}, 1), ({"length": -1, "max_episode_steps": 1}, 2)])
def test_a_time_limit_is_not_the_end_of_the_rewards(ending, value):
    train(total_steps=64 * 10, algorithm="ppo_v", gamma=0.5, env_kwargs={"prize": 0, "wage": 1, **ending})
    assert load_policy("run").network(torch.eye(3))[1].flatten().tolist() == pytest.approx([value] * 3, abs=0.1)


def test_a_run_of_format_1_opens_and_resumes():
    """Written by trl-ext 0.1.0."""
    shutil.copytree(FIXTURES / "control_format_1", "run")
    first = json.loads(Path("run/results.json").read_text())["log_history"]
    assert load_policy("run").act(np.zeros(4, np.float32)) in (0, 1)
    resumed = train(env="CartPole-v1", eval_episodes=0, anneal_learning_rate=False, resume=True)["log_history"]
    assert (resumed[:1], [log["step"] for log in resumed]) == (first, [64, 128])


def test_an_environments_key_reaches_no_file():
    gym.register("Keyed-v0", lambda api_key: Cue(), disable_env_checker=True)
    options = {"env": "Keyed-v0", "env_kwargs": {"api_key": "K3Y-K3Y"}, "anneal_learning_rate": False}
    train(**options)
    assert len(train(total_steps=192, resume=True, **options)["log_history"]) == 3
    assert not [path for path in Path("run").iterdir() if b"K3Y-K3Y" in path.read_bytes()]


def test_results_are_never_overwritten():
    first = train()
    with pytest.raises(InputError, match="already holds a run"):
        train()
    with pytest.raises(InputError, match=r"`retries` is 2, but the run in run has 1\.2"):
        train(resume=True, retries=2)
    with pytest.raises(InputError, match="has already taken 128"):
        train(resume=True, total_steps=64)
    with FileLock("run/.lock"), pytest.raises(InputError, match="Another process"):
        train(resume=True)
    assert json.loads(Path("run/results.json").read_text()) == first
    assert train(resume=True)["log_history"] == first["log_history"]
    assert train(resume=True, total_steps=192)["log_history"][:-1] == first["log_history"]

    save_file({}, "run/checkpoint.safetensors", {"header": '{"format": "trl-ext-control", "version": 2}'})
    with pytest.raises(InputError, match="'version': 2"):
        train(resume=True)
    Path("run/checkpoint.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="Cannot read"):
        train(resume=True)
    Path("run/checkpoint.safetensors").unlink()
    with pytest.raises(InputError, match="holds no run to resume"):
        train(resume=True)


def test_the_learning_rate_falls_by_update_and_fixes_the_budget(monkeypatch):
    rates, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (rates.append(self.param_groups[0]["lr"]), step(self)))
    train(anneal_learning_rate=True, epochs=1)
    assert rates == pytest.approx([1e-3, 1e-3, 5e-4, 5e-4])
    with pytest.raises(InputError, match="`total_steps` is 256"):
        train(anneal_learning_rate=True, epochs=1, resume=True, total_steps=256)


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train("~/run")
    assert load_policy("~/run").act(0, Cue.observation_space) in range(3)
    assert plot("~/run", "~/plots") == [tmp_path / "home/plots/learning.png"]
    main(["bandit", "--algorithms", "ucb", "--rounds", "1", "--output_dir=~/bandits"])
    main(["recipes", "quickstart", "--output_dir=~/recipes"])
    assert {path.name for path in Path("home").iterdir()} >= {"run", "plots", "bandits", "recipes"}
    assert not Path("~").exists()


def test_a_broken_reward_stops_the_run():
    with pytest.raises(InputError, match="reward that is NaN or infinite"):
        train(env_kwargs={"wage": float("nan")})
    with pytest.raises(InputError, match="Update 1 is not finite"):
        train(env_kwargs={"wage": 1e30})


BYTES = gym.spaces.Box(0, 255, (2,), np.uint8)


def test_an_image_is_scaled_wherever_it_lies():
    space = gym.spaces.Dict([("hand", gym.spaces.Discrete(2)), ("eyes", gym.spaces.Tuple([BYTES]))])
    assert as_vector(space, {"eyes": ([51, 255],), "hand": 1}) == pytest.approx([0, 1, 0.2, 1])


def test_a_policy_scales_bytes_without_being_given_their_space(monkeypatch):
    def make():
        return gym.wrappers.TransformObservation(Cue(), lambda cue: np.uint8([100 * cue, 255]), BYTES)

    monkeypatch.setitem(gym.registry, "Bytes-v0", gym.envs.registration.EnvSpec("Bytes-v0", make))
    train(env="Bytes-v0")
    policy, seen = load_policy("run"), np.uint8([51, 255])
    expected = policy.network.logits(torch.tensor([0.2, 1])).softmax(0).tolist()
    assert policy.probabilities(seen) == pytest.approx(expected)
    assert policy.probabilities(seen, BYTES) == pytest.approx(expected)


def test_a_policy_refuses_the_wrong_observation():
    train(env="Blackjack-v1")
    policy = load_policy("run")
    assert policy.probabilities((14, 3, 0), gym.make("Blackjack-v1").observation_space).sum() == pytest.approx(1)
    with pytest.raises(InputError, match=r"takes \(45,\)\. Pass the environment's `observation_space`"):
        policy.act((14, 3, 0))
    with pytest.raises(InputError, match="Cannot read"):
        load_policy("elsewhere")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Brekout", "Asterix, Breakout, Freeway, SpaceInvaders, Craftax-Symbolic-v1. Did you mean `Breakout`"),
        ('--env FrozenLake-v1 --env_kwargs {"is_slippery":no}', "`no` in line 1 may be a flag or a word"),
        ("--env Pendulum-v1", "continuous actions"),
        ("--env absent.games:space/Game-v0", "No module named 'absent'"),
        ('--env CartPole-v1 --env_kwargs {"mass":1}', "unexpected keyword argument 'mass'"),
        ("--env CartPole-v1 --env_kwargs [1]", "must be a JSON object"),
        ("--env CartPole-v1 --env_kwargs {", "must be JSON or YAML"),
        ('--env FrozenLake-v1 --env_kwargs {"map_name":"9x9"}', r"`env_kwargs` .* KeyError\('9x9'\)"),
        ('--env CartPole-v1 --env_kwargs {"max_episode_steps":0}', "max_episode_steps"),
        ('--env Cue-v0 --env_kwargs {"wage":"high"}', "Cue-v0 does not run with `env_kwargs`"),
        ("--eval_episodes 0 --eval_interval 2", "`eval_interval` has no effect with `eval_episodes` 0"),
        ("--eval_episodes 0 --max_eval_steps 9", "`max_eval_steps` has no effect"),
        ("--retrys 2", "Unknown setting `--retrys`. Did you mean `retries`"),
        ("--replace_q perhaps", "must be true or false"),
        ("--env_kwargs {}", "applies only to Gymnasium"),
        ("--retries 0", "`retries` is 0.0, but must be a finite number above 0"),
        ("--retries -1", "above 0"),
        ("--retries nan", "above 0"),
        ("--total_steps 1000", "one update takes 131,072 steps"),
        ("--minibatch_size 1000", "must divide"),
        ("--algorithm ppo", "reppo, ppo_v, ppo_q, rnd"),
        ("--algorithm ppo_v --retries 2", "`retries` applies only to the algorithm `reppo`"),
        ("--rnd_reward_scale 2", "applies only to the algorithm `rnd`"),
        ("--gamma 1.5", "from 0 to 1"),
        ("--device cuda:99", "this machine has: cpu"),
        ("--env Breakout", r"pip install '\.\[control\]'"),
        ("--env Craftax-Symbolic-v1", r"pip install '\.\[control\]' imageio && pip install --no-deps craftax"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(flags, message, monkeypatch):
    for package in ("gymnax", "craftax"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=message) as error:
        main(["reppo", "--output_dir", "run", *flags.split()])
    assert "\n" not in str(error.value)
    assert not Path("run").exists()


def test_a_game_spelt_with_a_space_is_unknown_too():
    with pytest.raises(InputError, match=r"one of: Asterix, .* Did you mean `SpaceInvaders`"):
        train(env="Space Invaders")


def test_seeds_are_plotted_as_one_curve():
    returns = [[log["return"] for log in train(f"runs/{seed}", seed=seed)["log_history"]] for seed in range(2)]
    curves = [line for axes in figures("runs")["learning"].axes for line in axes.lines]
    mean = pytest.approx(np.mean(returns, axis=0))
    assert any(line.get_label().startswith("RePPO (m = 1.2)") and line.get_ydata() == mean for line in curves)
