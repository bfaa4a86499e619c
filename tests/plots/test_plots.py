"""What is drawn, read back from the figures and compared with sums worked out here."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from trl_ext import InputError
from trl_ext.cli import main
from trl_ext.plots import figures, plot


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))
    return path


def history(columns):
    """Steps count from 1, unless `step` is a column."""
    rows = zip(*columns.values(), strict=True)
    return [{"step": step} | dict(zip(columns, row, strict=True)) for step, row in enumerate(rows, 1)]


def training(folder, **columns):
    return write(f"{folder}/trainer_state.json", {"log_history": history(columns or {"reward": [0, 1]})})


def control(folder, columns, label="RePPO", task="Breakout", seed=0, version=1):
    header = {"format": "trl-ext-control", "version": version, "label": label, "task": task, "seed": seed}
    return write(f"{folder}/results.json", header | {"log_history": history(columns)})


def evaluation(folder, model="org/model", **sizes):
    def scores(n):  # in a file, `pass@10` may come before `pass@2`
        values = {f"pass@{k}": 1 - 0.99**k for k in sorted(range(1, n + 1), key=str)} | {f"avg@{n}": 0.01}
        return {name: {"value": value, "low": value / 2, "high": (1 + value) / 2} for name, value in values.items()}

    datasets = {name: {"metrics": scores(n)} for name, n in (sizes or {"gsm8k": 4}).items()}
    return write(
        f"{folder}/results.json", {"format": "trl-ext-eval", "version": 1, "model": model, "datasets": datasets}
    )


def learning(runs="runs", **options):
    return figures(runs, kinds=["learning"], **options)["learning"]


def points(axes, line=0):
    return dict(axes.lines[line].get_xydata())


def band(axes, x):
    vertices = np.concatenate([path.vertices for path in axes.collections[0].get_paths()])
    heights = vertices[vertices[:, 0] == x, 1]
    return heights.min(), heights.max()


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def exact_bootstrap(values, statistic, tail):
    """The interval that leaves out `tail` at each end, over every resample there is."""
    results = sorted(statistic(sorted(sample)) for sample in itertools.product(values, repeat=len(values)))
    cut = int(tail * len(results))
    return results[cut], results[-1 - cut]


@pytest.mark.parametrize("kind", ["training", "control"])
def test_seeds_give_a_centre_and_a_bootstrap_interval(kind):
    values = [3.0, 100.0, 1.0, 7.0, 2.0, 20.0]
    for seed, value in enumerate(values):
        if kind == "training":
            training(f"runs/a-seed{seed}", reward=[value, -value])
        else:
            control(f"runs/{seed}", {"return": [value, -value]}, seed=seed)
    centre = statistics.fmean if kind == "training" else lambda ordered: statistics.fmean(ordered[1:-1])
    (axes,) = learning().axes
    middle = 133 / 6 if kind == "training" else (2 + 3 + 7 + 20) / 4
    assert points(axes) == pytest.approx({1: middle, 2: -middle})
    wide, narrow = (exact_bootstrap(values, centre, tail) for tail in (0.017, 0.033))  # 2.5%, within 3 standard errors
    for low, high in (band(axes, 1), -np.array(band(axes, 2))[::-1]):
        assert wide[0] - 1e-9 <= low <= narrow[0] + 1e-9
        assert narrow[1] - 1e-9 <= high <= wide[1] + 1e-9


def test_seeds_with_other_steps_are_interpolated_and_never_extended():
    training("runs/a_s1", step=[0, 4], reward=[0, 8])
    training("runs/a_s2", step=[0, 1, 2], reward=[2, 2, 2])
    figure = learning()
    assert points(figure.axes[0]) == {0: 1, 1: 2, 2: 3, 4: 8}
    assert legend(figure) == ["a, 1 to 2 seeds"]


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["grpo-seed1", "grpo-seed2", "repo_s1", "repo_s2"], ["grpo, 2 seeds", "repo, 2 seeds"]),
        (["grpo/seed_1", "grpo/seed_2", "repo/seed_1"], ["grpo, 2 seeds", "repo"]),
        (["seed1/grpo", "seed2/grpo", "Seed=1_repo", "Seed=2_repo"], ["repo, 2 seeds", "grpo, 2 seeds"]),
        (["a-seed1-lr1", "a-seed2-lr1", "a-seed1-lr2"], ["a-lr1, 2 seeds", "a-lr2"]),
        (["steps10", "steps2", "s1-32B", "s2-32B"], ["s1-32B", "s2-32B", "steps2", "steps10"]),
        (["big/grpo", "small/grpo", "small/repo"], ["big/grpo", "small/grpo", "repo"]),
    ],
)
def test_folder_names_group_seeds(folders, names):
    for folder in folders:
        training(f"runs/{folder}")
    assert legend(learning()) == names


def test_labels_name_and_group_runs():
    runs = [training(name, reward=[value]) for name, value in (("a", 1), ("b", 5), ("c", 2))]
    figure = learning(runs, labels=["Ours", "Theirs", "Ours"])
    assert legend(figure) == ["Ours, 2 seeds", "Theirs"]
    assert [points(figure.axes[0], line) for line in (0, 2)] == [{1: 1.5}, {1: 5}]
    assert list(figure.axes[0].lines[1].get_ydata()) == [1, 2]  # one point's interval is a bar


def test_a_run_counts_once_and_by_its_latest_state():
    training("runs/a/checkpoint-9", reward=[9])
    training("runs/a/checkpoint-10", reward=[10])
    Path("runs/a/checkpoint-11").mkdir()  # still being written
    Path("runs/a/loop").symlink_to("..")
    evaluation("runs/a/checkpoint-9/eval")
    drawn = figures(["runs", "runs/a"])
    assert list(drawn) == ["learning", "pass_at_k"]
    assert (legend(drawn["learning"]), points(drawn["learning"].axes[0])) == (["a"], {1: 10})
    assert legend(learning(["runs/a/checkpoint-9", "runs/a/checkpoint-10"])) == ["a/checkpoint-9", "a/checkpoint-10"]
    training("runs/a", reward=[11])
    assert points(learning().axes[0]) == {1: 11}


@pytest.mark.parametrize(("final_steps", "final_time", "drawn"), [(2, 100, 7), (2, 300, 1), (4, 100, 1)])
def test_a_finished_run_that_goes_on_is_read_from_its_checkpoint(final_steps, final_time, drawn):
    os.utime(training("runs/a/checkpoint-3", reward=[7] * 3), (200, 200))
    os.utime(training("runs/a", reward=[1] * final_steps), (final_time, final_time))
    assert set(points(learning().axes[0]).values()) == {drawn}


def test_gaps_repeats_and_smoothing():
    rewards = [1, None, math.nan, math.inf, 99, 3, 8, 1]
    training("runs/a", step=[1, 2, 3, 4, 5, 5, 6, 7], reward=rewards, eval_reward=rewards)
    smooth, held_out = learning(smooth=3).axes
    assert points(held_out) == {1: 1, 5: 99, 6: 8, 7: 1}
    assert points(smooth) == {1: 1, 5: 2, 6: 4, 7: 4}


def test_default_and_requested_metrics():
    training("runs/a", reward=[1], loss=[2], **{"eval_pass@2": [3], "eval_pass@16": [4], "eval_reward": [None]})
    assert [(a.get_ylabel(), points(a)) for a in learning().axes] == [("Reward", {1: 1}), ("Held-out pass@16", {1: 4})]
    assert [(a.get_ylabel(), points(a)) for a in learning(metrics="loss").axes] == [("loss", {1: 2})]
    training("runs/a", eval_reward=[0.3], **{"eval_pass@1": [0.30000001]})
    assert [axes.get_ylabel() for axes in learning().axes] == ["Held-out reward"]


def test_tasks_get_panels_and_bandits_their_own_interval():
    control("runs/a", {"return": [1, 2]}, task="Asterix")
    control("runs/b", {"return": [3, 4]}, task="Breakout")
    control("runs/c", {"regret": [5, 6], "regret_low": [4, 2], "regret_high": [7, 9]}, "UCB", "Gaussian")
    panels = learning().axes
    assert [(a.get_title(), points(a)[2]) for a in panels] == [("Asterix", 2), ("Breakout", 4), ("Gaussian", 6)]
    assert band(panels[2], 2) == (2, 9)
    assert panels[0].lines[0].get_color() == panels[1].lines[0].get_color() != panels[2].lines[0].get_color()


def test_pass_at_k():
    evaluation("runs/cold", gsm8k=12, aime=4096)
    evaluation("runs/hot", gsm8k=12)
    evaluation("runs/tuned", "out/rl/checkpoint-5", gsm8k=1)
    figure = figures("runs")["pass_at_k"]
    assert legend(figure) == ["model (cold)", "model (hot)", "rl/checkpoint-5"]
    assert [axes.get_title() for axes in figure.axes] == ["gsm8k", "aime"]
    k = np.arange(1, 4097)
    np.testing.assert_allclose(figure.axes[1].lines[0].get_xydata(), np.stack([k, 1 - 0.99**k], axis=1))
    assert band(figure.axes[0], 2) == pytest.approx((0.0199 / 2, 1.0199 / 2))


def test_time_weighs_logs_by_their_steps_and_counts_retrieval_once():
    training("runs/a-seed1", step=[3, 4], **{"time/generate": [1, 5], "time/insert": [1, 1], "time/update": [4, 4]})
    training("runs/a-seed2", **{"time/generate": [4], "time/update": [6]})
    figure = figures("runs")["time"]
    bars = {
        name: (bar.get_x(), bar.get_width()) for name, bar in zip(legend(figure), figure.axes[0].patches, strict=True)
    }
    assert (bars["generate"], bars["update"], bars["optimizer"]) == ((0, 3), (3, 5), (8, 0))


def test_collapse():
    reasoning = {"reasoning/retrieval_accuracy": [0.9, 0.2], "reasoning/retrieval_chance": [0.125, 0.25]}
    training("runs/a", reward_group_std=[0.5, 0], **reasoning, **{"episodes/reasoning_length": [0, 0]})
    spread, retrieval = figures("runs")["collapse"].axes
    assert points(spread) == {1: 0.5, 2: 0}
    assert [points(retrieval, line) for line in (0, 1)] == [{1: 0.9, 2: 0.2}, {1: 0.125, 2: 0.25}]


def test_names_stay_text():
    name, shown = "_$\\frac{$\x1b<b>\n", "_$\\frac{$\\x1b<b>\\n"
    training("a", **{name: [1], "time/update": [1]})
    evaluation("a", **{name: 2})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        files = plot("a", labels=[name], metrics=[name], formats=["svg"])
    counts = {file.stem: list(ElementTree.parse(file).getroot().itertext()).count(shown) for file in files}
    assert counts == {"learning": 2, "pass_at_k": 2, "time": 1}


def test_many_runs_differ_and_the_legend_hides_nothing():
    for index in range(30):
        training(f"runs/{'a long name ' * (index % 5)}{index}")
    figure = learning()
    figure.draw_without_rendering()
    (axes,), box = figure.axes, figure.legends[0].get_window_extent()
    assert len({(line.get_color(), line.get_linestyle(), line.get_marker()) for line in axes.lines}) == 30
    assert not box.overlaps(axes.get_tightbbox())
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1
    assert axes.bbox.height > 2 * figure.dpi


def test_the_command_saves_each_format_without_torch_or_pyplot():
    training("run")
    code = "import sys, trl_ext.cli as c; c.main(); assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "plot", "run", "--formats", "png", "pdf"]
    png, pdf = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert (png, pdf) == ("run/plots/learning.png", "run/plots/learning.pdf")
    assert Path(png).read_bytes().startswith(b"\x89PNG")
    assert b"/CIDFontType2" in Path(pdf).read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows(encoding):
    file = Path(control("runs/a", {"return": ["1.5", 2]}))
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding=encoding, newline="\r\n")
    assert points(learning().axes[0]) == {1: 1.5, 2: 2}


def test_another_programs_results_are_named_and_left_out(caplog):
    training("runs/a")
    write("runs/b/results.json", {"accuracy": 1})
    assert legend(learning()) == ["a"]
    assert "runs/b/results.json is neither" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "absent does not exist"),
        ("empty", "empty holds no trainer_state.json"),
        ("cut", "cut/trainer_state.json is cut short"),
        ("newer", "version 2, and this reads 1. Upgrade"),
        ("list.json", "list.json is neither"),
        ("stepless", "entry 2 of `log_history` has no `step`"),
        ("words", "`reward` is 'high', which is not a number"),
        ("silent", "nothing to draw yet"),
        ("twins", "both seed 0 of 'RePPO' on 'Breakout'"),
        ("good --metrics rewrd", "Did you mean `reward`"),
        ("good --metrics reward --kinds time", "Add `learning` to `kinds`"),
        ("good --kinds pass_at_k", "needs an evaluation"),
        ("good --kinds curves", "must be one of: learning"),
        ("good --formats jpg", "must be one of: png"),
        ("good --labels a b", "one label for each run"),
        ("good good --labels a b", "given twice"),
        ("good --smooth 0", "`smooth` is 0"),
        ("scores --smooth 2", "neither is drawn"),
        ("scores --metrics reward", "No run has a finite value of 'reward'"),
        ("scores --labels a", "one data set under one name"),
    ],
)
def test_bad_input(arguments, message):
    Path("empty").mkdir()
    training("good")
    Path(training("cut")).write_text('{"log_history": [{"st')
    control("newer", {"return": [1]}, version=2)
    write("list.json", [])
    training("stepless", step=[1, None])
    training("words", reward=["high"])
    training("silent", epoch=[1])
    for name in "ab":
        control(f"twins/{name}", {"return": [1]})
        evaluation(f"scores/{name}")
    with pytest.raises(SystemExit, match=message):
        main(["plot", *arguments.split()])
    assert not list(Path().glob("**/plots"))


def test_no_runs():
    with pytest.raises(InputError, match="at least one run"):
        plot([])


def test_help_on_plots_loads_no_matplotlib():
    code = (
        "import sys, trl_ext.cli as c\ntry: c.main(['plot', '--help'])\nfinally: assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
