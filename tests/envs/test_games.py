"""The games' rules and generators, checked from the text that they show."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st
from solvers import MOVES, find, solve_lake, solve_sokoban

from trl_ext import InputError
from trl_ext.envs import Bandit, FrozenLake, Sokoban, read_levels, sokoban_generator
from trl_ext.envs.factory import GAMES

SEEDS = st.integers(0, 2**31 - 1)
CORRIDOR = "#######\n#@$ . #\n#######"


def win(game, actions):
    steps = [game.step(action) for action in actions]
    assert [step[2] for step in steps] == [step[4]["success"] for step in steps] == [False] * len(steps[1:]) + [True]
    return sum(step[1] for step in steps)


@pytest.mark.parametrize(
    ("name", "size", "boxes", "symbols"),
    [("sokoban", 6, 1, "#_O√XPS"), ("sokoban_large", 8, 2, "#_O√XPS"), ("sokoban_new_vocabulary", 6, 1, "W.GBCA@")],
)
@given(seed=SEEDS)
def test_a_solver_wins_generated_sokoban_for_the_stated_return(name, size, boxes, symbols, seed):
    game = GAMES[name]()
    shown, _ = game.reset(seed=seed)
    assert set(shown) <= set(symbols + "\n")
    assert f"{symbols[4]} box," in game.rules
    grid = shown.translate(str.maketrans(symbols, "#_O√XPS"))
    assert [len(row) for row in grid.split("\n")] == [size] * size
    assert len(find(grid, "X")) == len(find(grid, "OS")) == boxes
    path = solve_sokoban(grid)
    assert win(game, path) == pytest.approx(10 + boxes - 0.1 * len(path))


def test_default_sokoban_is_varied_and_fits_the_action_budget():
    grids = [Sokoban().reset(seed=seed)[0] for seed in range(300)]
    lengths = [len(solve_sokoban(grid)) for grid in grids]
    assert len(set(grids)) >= 280
    assert median(lengths) == 4
    assert sum(length > 10 for length in lengths) <= 3


@given(seed=SEEDS, size=st.integers(2, 8), ice=st.floats(0, 1))
def test_a_solver_crosses_generated_lakes(seed, size, ice):
    game = FrozenLake(size, ice, slip_probability=0)
    grid, _ = game.reset(seed=seed)
    assert len(find(grid, "PG_O")) == size**2
    assert win(game, solve_lake(grid)) == 1


@pytest.mark.parametrize("ice", [0.8, 0.95])
def test_the_share_of_ice(ice):
    cells = Counter("".join(FrozenLake(ice_probability=ice).reset(seed=seed)[0] for seed in range(300)))
    assert cells["_"] / (cells["_"] + cells["O"]) == pytest.approx(ice, abs=0.025)


def test_seeds_give_the_same_layouts_and_noise_in_other_processes_without_torch():
    program = """
import sys
from trl_ext.envs import env_factory
from trl_ext.envs.factory import GAMES
for seed in range(60):
    env = env_factory(list(GAMES))()
    print(ascii(env.reset(seed=seed, options={"noise_seed": 3})), ascii(env.step("</think><answer>Up||Left</answer>")))
assert not {"torch", "transformers", "trl"} & set(sys.modules)
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": hashing})
        for hashing in "12"
    )
    assert first == second
    assert all(f"'{name}'".encode() in first for name in GAMES)


@pytest.mark.parametrize("name", GAMES)
def test_a_layout_depends_on_the_seed_alone(name):
    def layouts(noise_seed):
        return [GAMES[name]().reset(seed=seed, options={"noise_seed": noise_seed})[0] for seed in range(12)]

    before = random.getstate()
    assert layouts(1) == layouts(2)
    assert len(set(layouts(1))) > 1
    assert len({GAMES[name]().reset()[0] for _ in range(40)}) > 1
    assert random.getstate() == before


def test_a_group_that_asks_at_once_generates_its_level_once(monkeypatch):
    calls, stream = [], sokoban_generator.stream

    def slow_stream(*arguments):
        calls.append(arguments)
        time.sleep(0.05)
        return stream(*arguments)

    monkeypatch.setattr(sokoban_generator, "stream", slow_stream)
    with ThreadPoolExecutor(16) as pool:
        games = [Sokoban(depth=77) for _ in range(16)]
        (grid,) = set(pool.map(lambda game: game.reset(seed=5)[0], games))
    assert len(calls) == 1
    for game in games:  # one episode's moves must not reach another's level
        win(game, solve_sokoban(grid))


@pytest.mark.parametrize(("settings", "ahead"), [({}, 1 / 3), ({"slip_probability": 0.2}, 0.8)])
def test_slips_within_a_group(settings, ahead):
    game = FrozenLake(ice_probability=1, **settings)
    seed = next(seed for seed in range(99) if find(game.reset(seed=seed)[0], "P") == {1 + 1j})
    moves = Counter()
    for noise_seed in range(1000):
        game.reset(seed=seed, options={"noise_seed": noise_seed})
        (position,) = find(game.step("Down")[0], "P√")
        moves[position - (1 + 1j)] += 1 / 1000
    assert moves == pytest.approx({1j: ahead, -1: (1 - ahead) / 2, 1: (1 - ahead) / 2}, abs=0.045)


def test_a_hole_ends_the_game():
    game = FrozenLake(slip_probability=0)
    next(seed for seed in range(99) if "PO" in game.reset(seed=seed)[0])
    grid, *rest = game.step("right")
    assert "_X" in grid
    assert rest == [0, True, False, {"success": False}]
    with pytest.raises(InputError, match="Call `reset`"):
        game.step("Left")


def pull(game, arm, seed=0, **options):
    game.reset(seed=seed, options=options)
    _, reward, terminated, _, info = game.step(arm)
    assert terminated
    return reward, info["success"]


@pytest.mark.parametrize("seeds", [lambda n: (0, n), lambda n: (n, 0), lambda n: (n, n)])
def test_the_risky_arm_pays_a_quarter_of_the_time_and_always_succeeds(seeds):
    pulls = Counter(pull(Bandit(), "Dragon", seed, noise_seed=noise) for seed, noise in map(seeds, range(2000)))
    assert pulls == pytest.approx({(1, True): 500, (0, True): 1500}, abs=60)


@pytest.mark.parametrize(
    ("name", "evaluation", "safe", "risky"),
    [
        ("bandit", True, "Phoenix", "Dragon"),
        ("bandit_reversed", False, "Dragon", "Phoenix"),
        ("bandit_professions", False, "Teacher", "Engineer"),
        ("bandit_professions", True, "Librarian", "Trader"),
        ("bandit_professions_reversed", True, "Trader", "Librarian"),
    ],
)
def test_bandit_roles(name, evaluation, safe, risky):
    assert pull(GAMES[name](), safe, evaluation=evaluation) == (0.15, False)
    assert pull(GAMES[name](), risky, evaluation=evaluation)[1]


def test_success_is_the_arm_that_pays_more_on_average():
    game = Bandit(risky_probability=0.1)
    assert [pull(game, arm)[1] for arm in ("Phoenix", "Dragon")] == [True, False]


def test_the_seed_picks_a_pair_of_arms_and_their_order():
    game = Bandit([["A", "B"], ["C", "D"]])
    shown = Counter(game.reset(seed=seed)[0] for seed in range(800))
    assert shown == pytest.approx(dict.fromkeys(["A, B", "B, A", "C, D", "D, C"], 200), abs=40)


def test_pushing():
    game = Sokoban.from_text("#######\n#@$.  #\n# $$..#\n#######")
    game.reset()
    for action, middle, reward in [
        ("Up", "#PXO__#\n#_XXOO#", -0.1),  # a wall
        ("Down", "#_XO__#\n#PXXOO#", -0.1),
        ("Right", "#_XO__#\n#PXXOO#", -0.1),  # two boxes in a row
        ("Up", "#PXO__#\n#_XXOO#", -0.1),
        ("Right", "#_P√__#\n#_XXOO#", 0.9),
        ("Down", "#_P√__#\n#_XXOO#", -0.1),  # a box against a wall
        ("Right", "#__SX_#\n#_XXOO#", -1.1),
        ("Left", "#_POX_#\n#_XXOO#", -0.1),  # no pulling
    ]:
        assert game.step(action)[:3] == (f"#######\n{middle}\n#######", pytest.approx(reward), False)


def test_a_bare_game_given_a_whole_reply_names_the_wrapper():
    game = Sokoban()
    game.reset(seed=0)
    with pytest.raises(InputError, match=r"Up, Down, Left, Right.*`TextGame`"):
        game.step("<answer>Up</answer>")


def test_a_level_column_replaces_the_generator():
    assert Sokoban().reset(seed=0, options={"level": CORRIDOR})[0] == "#######\n#PX_O_#\n#######"
    assert Sokoban().reset(seed=0, options={"level": None}) == Sokoban().reset(seed=0)


def test_indented_ragged_levels_with_covered_targets():
    game = Sokoban.from_text("""
        ; a title
        #####
        #+$-###
        #*_   #
        #######
    """)
    assert game.reset()[0] == "#######\n#SX_###\n#√____#\n#######"


@pytest.mark.parametrize("name", ["boxoban_unfiltered.txt", "boxoban_medium.txt"])
def test_boxoban_files(samples, name):
    text = (samples / name).read_text()
    expected = [
        block.split("\n", 1)[1].strip().translate(str.maketrans(" .$@", "_OXP")) for block in text.split(";")[1:]
    ]
    assert len(expected) == 20
    assert [Sokoban.from_text(level).reset()[0] for level in read_levels(samples / name)] == expected
    assert {Sokoban.from_text(text).reset(seed=seed)[0] for seed in range(200)} == set(expected)


def test_a_level_file_saved_on_windows(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("levels.txt").write_text(f"; 0\n{CORRIDOR} \n; 1\n{CORRIDOR}", encoding="utf-8-sig", newline="\r\n")
    assert read_levels("~/levels.txt") == [CORRIDOR, CORRIDOR]


@pytest.mark.parametrize(
    ("level", "fault"),
    [
        ("", "no Sokoban level"),
        (CORRIDOR.split("\n"), "no Sokoban level"),
        ("#####\n#PXO#\n#####", "unknown symbol 'P' on line 2"),
        ("#####\n# $.#\n#####", "0 players"),
        ("######\n#@$.+#\n######", "2 players"),
        ("######\n#@$$.#\n######", "2 box(es) for 1 target(s)"),
        ("####\n#@*#\n####", "no box left"),
        ("#####\n#@$.#\n## ##", "gap in its wall on line 3"),
        ("######\n#@$#.#\n######", "walled off"),
    ],
)
def test_a_malformed_level_shows_what_was_expected(level, fault):
    with pytest.raises(InputError) as error:
        Sokoban.from_text(level)
    assert fault in str(error.value)
    assert "#####\n#@$.#\n#####" in str(error.value)


def test_faults_in_a_file_name_it():
    with pytest.raises(InputError, match=r"Cannot read levels\.txt"):
        read_levels("levels.txt")
    Path("levels.txt").write_text(f"; 0\n{CORRIDOR}\n\n; 1\n{CORRIDOR.replace('@', ' ')}")
    with pytest.raises(InputError, match=r"levels\.txt: The Sokoban level at line 7 has 0 players"):
        read_levels("levels.txt")


@given(row=st.integers(0, 2), column=st.integers(0, 6), symbol=st.sampled_from([*"#@$.*+ ;x\n", ""]), seed=SEEDS)
def test_an_edited_level_is_refused_or_keeps_its_pieces_in_play(row, column, symbol, seed):
    at = row * 8 + column
    try:
        game = Sokoban.from_text(CORRIDOR[:at] + symbol + CORRIDOR[at + 1 :])
    except InputError:
        return
    game.reset()
    for action in random.Random(seed).choices(list(MOVES), k=12):
        grid, _, over, *_ = game.step(action)
        assert len(find(grid, "PS")) == 1
        assert len(find(grid, "X√")) == len(find(grid, "O√S")) > 0
        if over:
            break
