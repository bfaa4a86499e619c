"""FrozenLake, told as coordinates: one move a turn for five turns, and one move in five slips."""

from itertools import product

from trl_ext.envs import FrozenLake

from .task import Pretraining, Task

SIZE, TURNS, SLIP_PROBABILITY = 4, 5, 0.2
LESSON_ACCURACY = 0.3
"""How often a lesson's move heads for the goal, holes or not. Its other moves are random."""
CELLS = [f"{row}{column}" for row, column in product(range(SIZE), repeat=2)]


class CoordinateLake:
    """Opens with the goal, the holes and the player, as in ` G03 O11 O20 P32`, and then shows the player alone."""

    def __init__(self):
        self.game = FrozenLake(SIZE, slip_probability=SLIP_PROBABILITY)

    def reset(self, *, seed=None, options=None):
        grid, _ = self.game.reset(seed=seed, options=options)
        return _coordinates(grid, "GOP"), {}

    def step(self, reply):
        if self.game.action_named(reply) is None:
            return "", -0.1, True, False, {"success": False, "invalid_action": True}
        grid, *outcome = self.game.step(reply)
        return _coordinates(grid, "P"), *outcome


class Lake(Task):
    tokens = (*(f" {symbol}{cell}" for symbol in "GOP" for cell in CELLS), *(f" {a}" for a in FrozenLake.actions))
    pretraining = Pretraining(steps=300)
    longest_completion = " Right P00" * TURNS
    env = CoordinateLake

    def draw(self, kind, rng):
        seed = rng.randrange(2**30)
        return {"seed": seed}, CoordinateLake().reset(seed=seed)[0]

    def lesson(self, rng):
        env, lesson = CoordinateLake(), []
        text, _ = env.reset(seed=self.problem("lakes", "train", rng)["seed"])
        goal = text.split()[0]
        for _ in range(TURNS):
            moves = _towards(goal, text.split()[-1]) if rng.random() < LESSON_ACCURACY else FrozenLake.actions
            lesson += [text, f" {rng.choice(moves)}"]
            text, _, is_over, *_ = env.step(lesson[-1])
            if is_over:
                break
        return lesson

    def episode_settings(self, tokenizer):
        return {"max_turns": TURNS, "max_turn_length": 1, "env_threads": False}


def _coordinates(grid, symbols):
    cells = list(zip(CELLS, grid.replace("\n", ""), strict=True))
    return "".join(f" {symbol}{cell}" for symbol in symbols for cell, shown in cells if shown == symbol)


def _towards(goal, player):
    (_, row, column), (_, own_row, own_column) = goal, player
    helps = {"Up": row < own_row, "Down": row > own_row, "Left": column < own_column, "Right": column > own_column}
    return [move for move in helps if helps[move]]
