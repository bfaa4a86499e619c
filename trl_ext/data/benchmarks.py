"""The benchmarks that the papers report, by name. docs/benchmarks.md gives the source of each entry."""

from dataclasses import dataclass
from typing import Literal

type Reward = Literal["math", "choice", "exact_match"]


@dataclass(frozen=True)
class Benchmark:
    title: str
    hub_name: str
    reward: Reward
    prompt_column: str
    answer_column: str
    config: str | None = None
    test_split: str = "test"
    train_split: str | None = None
    """`None` for a benchmark that is only a test set."""


def _questions(title: str, config: str, test_split: str = "dev", train_split: str | None = "train") -> Benchmark:
    """Where a test set's answers are secret, the papers report on `dev`."""
    hub_name = "RUC-NLPIR/FlashRAG_datasets"
    return Benchmark(title, hub_name, "exact_match", "question", "golden_answers", config, test_split, train_split)


BENCHMARKS: dict[str, Benchmark] = {
    "gsm8k": Benchmark("GSM8K", "openai/gsm8k", "math", "question", "answer", "main", train_split="train"),
    "math500": Benchmark("MATH-500", "HuggingFaceH4/MATH-500", "math", "problem", "answer"),
    "olympiadbench": Benchmark("OlympiadBench", "zwhe99/simplerl-OlympiadBench", "math", "question", "final_answer"),
    "minerva": Benchmark("Minerva", "zwhe99/simplerl-minerva-math", "math", "problem", "answer"),
    "aime24": Benchmark("AIME 2024", "HuggingFaceH4/aime_2024", "math", "problem", "answer", test_split="train"),
    "aime25": Benchmark("AIME 2025", "math-ai/aime25", "math", "problem", "answer"),
    "amc23": Benchmark("AMC 2023", "math-ai/amc23", "math", "question", "answer"),
    "mmlu_pro": Benchmark("MMLU-Pro", "TIGER-Lab/MMLU-Pro", "choice", "question", "answer"),
    "hotpotqa": _questions("HotpotQA", "hotpotqa"),
    "2wiki": _questions("2WikiMultiHopQA", "2wikimultihopqa"),
    "musique": _questions("MuSiQue", "musique"),
    "bamboogle": _questions("Bamboogle", "bamboogle", "test", None),
}
