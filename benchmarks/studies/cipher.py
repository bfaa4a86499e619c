"""Write a digit for each symbol of a word. Pre-training teaches some symbols, with mistakes, and leaves others out."""

from string import digits

from .small_model import exact
from .task import END, Pretraining, Task

TAUGHT = dict(zip("abcdefghij", "3816054927", strict=True))
SPELT = dict(zip(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"], digits, strict=True))
UNTAUGHT = dict(zip("klmnopqrst", "7250938146", strict=True))
# Nothing in a prompt says which reading is meant, so several tries can beat the best single one.
AMBIGUOUS = {"u": "15", "v": "82", "w": "47", "x": "60", "y": "39"}
READING_ODDS = (2, 1)
LESSON_ACCURACY = 0.8


class Cipher(Task):
    taught, opening = TAUGHT, ""
    tokens = (*digits, *(f" {letter}" for letter in TAUGHT | UNTAUGHT | AMBIGUOUS), "=")
    pretraining = Pretraining(steps=600)
    longest_completion = "00000"
    reward = staticmethod(exact)

    def draw(self, kind, rng):
        length = len(self.longest_completion)
        alphabets = {
            "taught": [self.taught] * length,
            "ambiguous": [self.taught] * (length - 2) + [AMBIGUOUS] * 2,
            "one untaught": [self.taught] * (length - 1) + [UNTAUGHT],
            "untaught": [UNTAUGHT] * length,
            "any": [self.taught | AMBIGUOUS | UNTAUGHT] * length,
        }[kind]
        word = [rng.choice(list(symbols)) for symbols in rng.sample(alphabets, length)]
        prompt = self.opening + "".join(f" {symbol}" for symbol in word) + "="
        answer = "".join(self._read(symbol, rng) for symbol in word)
        return {"prompt": prompt, "answer": answer, "trace": answer}, prompt

    def lesson(self, rng):
        row = self.problem("any", "train", rng)
        word = row["prompt"].removeprefix(self.opening).removesuffix("=").split()
        written = [
            digit if symbol not in UNTAUGHT and rng.random() < LESSON_ACCURACY else rng.choice(digits)
            for symbol, digit in zip(word, row["answer"], strict=True)
        ]
        return [row["prompt"], "".join(written) + END]

    def _read(self, symbol, rng):
        if symbol in AMBIGUOUS:
            return rng.choices(AMBIGUOUS[symbol], READING_ODDS)[0]
        return (self.taught | UNTAUGHT)[symbol]


class SpeltCipher(Cipher):
    """For SmolLM2. The taught symbols are the digits' names, which it knows, so that teaching it takes minutes."""

    taught = SPELT
    opening = "Code"  # it can hardly learn to read a text's first token
    longest_completion = "0000"
    is_pass_computed = True
    pretraining = Pretraining(steps=150, lessons_per_step=16, rate=1e-4, model="HuggingFaceTB/SmolLM2-135M-Instruct")
