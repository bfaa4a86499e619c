"""Two searches: one for a parcel's colour, and one on the shelf for that colour, which gives the parcel's weight.

Pre-training teaches the tags, both searches and the shelves of some colours, but not of those that real parcels have.
It also teaches the model to follow another agent's step, which a large model can do unaided.
"""

import random
from functools import partial
from string import ascii_lowercase, digits

from trl_ext.envs import ToolEnv
from trl_ext.methods.rapo.retrieval import NOTICE
from trl_ext.tools.trajectory import Trajectory, result_text

from .task import END, Pretraining, Task

SHELVES = tuple("ABCD")
TAUGHT_SHELVES = dict(zip(["white", "black", "brown", "grey"], SHELVES, strict=True))
SHELF_BY_COLOUR = dict(zip(["red", "blue", "green", "pink"], "CADB", strict=True))
HINTED_LESSONS, FOLLOWED_HINTS = 0.5, 0.7
SEARCH, ANSWER, ANSWERED = "<think></think><search>", "<think></think><answer>\\boxed{", "}</answer>"
HINT, HINTED = f"{NOTICE}\n<retrieve>\n", "\n</retrieve>\n"


def search(parcel, query):
    facts = random.Random(parcel)
    colour, weight = facts.choice(list(SHELF_BY_COLOUR)), facts.choice(digits)
    return {"colour": colour, SHELF_BY_COLOUR[colour]: weight}.get(query, "none")


class Depot:
    """A `ToolEnv` whose search knows which parcel is asked for."""

    def reset(self, *, seed=None, options=None):
        tools = {"search": partial(search, options["prompt"])}
        self.env = ToolEnv(tools, max_calls=2, grader=lambda answer, golds: answer in golds, system="")
        return self.env.reset(seed=seed, options=options)

    def step(self, reply):
        return self.env.step(reply)


class Shelves(Task):
    tokens = (
        *(*ascii_lowercase, *digits, *SHELVES, *TAUGHT_SHELVES, *SHELF_BY_COLOUR, "colour", "none", "?"),
        *(SEARCH, "</search>", *result_text("|").split("|"), ANSWER, ANSWERED, HINT, HINTED),
    )
    pretraining = Pretraining(steps=300)
    longest_completion = f"{HINT}{SEARCH}colour</search>{result_text('none')}{HINTED}" * 4 + f"{ANSWER}none{ANSWERED}"
    env = Depot

    def draw(self, kind, rng):
        parcel = "".join(rng.choices(ascii_lowercase, k=2)) + "?"
        return {"prompt": parcel, "answer": search(parcel, SHELF_BY_COLOUR[search(parcel, "colour")])}, parcel

    def lesson(self, rng):
        # A lesson's results are made up, so that it gives no real shelf or weight away.
        colour, weight = rng.choice([*TAUGHT_SHELVES, *SHELF_BY_COLOUR]), rng.choice(digits)
        right, own = (TAUGHT_SHELVES.get(colour) or rng.choice(SHELVES) for _ in range(2))
        hints = [_step(right, weight), ANSWER + weight + ANSWERED]
        first, second = (HINT + hint + HINTED if rng.random() < HINTED_LESSONS else "" for hint in hints)
        shelf = right if first and rng.random() < FOLLOWED_HINTS else own
        found = weight if shelf == right else "none"
        return [
            *(self.problem("parcels", "train", rng)["prompt"], _call("colour")),
            *(result_text(colour) + first, _call(shelf)),
            *(result_text(found) + second, ANSWER + found + ANSWERED + END),
        ]

    def episode_settings(self, tokenizer):
        return {"max_turn_length": len(tokenizer.tokenize(f"{ANSWER}none{ANSWERED}")) + 1, "env_threads": False}

    def trajectory(self, row):
        colour = search(row["prompt"], "colour")
        steps = _step("colour", colour), _step(SHELF_BY_COLOUR[colour], row["answer"])
        return Trajectory(row["prompt"], (*steps, ANSWER + row["answer"] + ANSWERED), 1.0)


def _call(query):
    return f"{SEARCH}{query}</search>"


def _step(query, result):
    return _call(query) + result_text(result)
