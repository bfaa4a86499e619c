"""Write a digit for each of five letters. Pre-training teaches some letters, with mistakes, and leaves others out."""

from string import digits

from .small_model import exact
from .task import END, Task

TAUGHT = dict(zip("abcdefghij", "3816054927", strict=True))
UNTAUGHT = dict(zip("klmnopqrst", "7250938146", strict=True))
# Nothing in a prompt says which reading is meant, so several tries can beat the best single one.
AMBIGUOUS = {"u": "15", "v": "82", "w": "47", "x": "60", "y": "39"}
READING_ODDS = (2, 1)
LESSON_ACCURACY = 0.8
LETTERS_BY_KIND = {
    "taught": [TAUGHT] * 5,
    "ambiguous": [TAUGHT] * 3 + [AMBIGUOUS] * 2,
    "one untaught": [TAUGHT] * 4 + [UNTAUGHT],
    "untaught": [UNTAUGHT] * 5,
    "any": [TAUGHT | AMBIGUOUS | UNTAUGHT] * 5,
}


class Cipher(Task):
    tokens = (*digits, *(f" {letter}" for letter in TAUGHT | UNTAUGHT | AMBIGUOUS), "=")
    pretraining_steps = 600
    longest_completion = "00000"
    reward = staticmethod(exact)

    def draw(self, kind, rng):
        word = [rng.choice(list(letters)) for letters in rng.sample(LETTERS_BY_KIND[kind], 5)]
        prompt, answer = "".join(f" {letter}" for letter in word) + "=", "".join(_read(letter, rng) for letter in word)
        return {"prompt": prompt, "answer": answer, "trace": answer}, prompt

    def lesson(self, rng):
        row = self.problem("any", "train", rng)
        written = [
            digit if letter not in UNTAUGHT and rng.random() < LESSON_ACCURACY else rng.choice(digits)
            for letter, digit in zip(row["prompt"].removesuffix("=").split(), row["answer"], strict=True)
        ]
        return [row["prompt"], "".join(written) + END]


def _read(letter, rng):
    return rng.choices(AMBIGUOUS[letter], READING_ODDS)[0] if letter in AMBIGUOUS else (TAUGHT | UNTAUGHT)[letter]
