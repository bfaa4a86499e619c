"""Times `math_reward` beside TRL's `accuracy_reward`, or measures its accuracy, on the public sample files.

python benchmarks/grading.py speed|accuracy|processor [--samples FOLDER]
"""

import argparse
import json
import os
import random
import time
from pathlib import Path

from trl_ext.rewards import math_reward, unreadable_golds, vote_labels
from trl_ext.rewards.extraction import boxed_answers
from trl_ext.rewards.maths.pool import POOL

BATCH, BATCHES = 64, 5
ROOT = r"\sqrt{2}"  # a gold that is a plain number would need no worker


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def boxed(answer):
    return rf"The final answer is $\boxed{{{answer}}}$."


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def gsm8k_solutions(samples):
    """Four models' solutions to each problem, with the gold and the data set's label."""
    return [
        (row[model]["solution"], row["ground_truth"].rpartition("A:")[2].strip(), row[model]["is_correct"])
        for row in read(samples / "gsm8k_model_solutions.jsonl")
        for model in row
        if model[0].isdigit()
    ]


def math_groups(problems):
    """Eight worked solutions a problem: its own four times, and four of other problems as wrong samples."""
    draw = random.Random(0)
    return [(other["solution"], row["answer"]) for row in problems for other in [row] * 4 + draw.sample(problems, 4)]


def workloads(samples):
    problems = read(samples / "math500.jsonl")
    # TRL reads only boxed answers and golds between dollar signs, so both graders get those.
    reboxed = [(text.rpartition("A:"), gold) for text, gold, _ in gsm8k_solutions(samples)]
    return {
        "GSM8K, models' samples": [(steps + boxed(answer.strip()), gold) for (steps, _, answer), gold in reboxed],
        "MATH-500": math_groups(problems[:250]),
        "MATH-500, no integer answers": math_groups([row for row in problems[250:] if not row["answer"].isdigit()]),
    }


def processor(samples):
    """Processor time, which other programs on the machine disturb less than they do the clock."""
    for name, rows in workloads(samples).items():
        before = sum(os.times()[:4])
        for start in range(0, len(rows), BATCH):
            math_reward(*zip(*rows[start : start + BATCH], strict=True))
        POOL.close()  # a worker's time counts once it has ended
        print(f"{name}: {len(rows)} replies, {sum(os.times()[:4]) - before:.2f} s with the workers and their start")


def speed(samples):
    from trl.rewards import accuracy_reward

    towers = [boxed(f"{n}^{{{n}^{{{n}^{{{n}}}}}}}") for n in range(5, 13)] + [boxed(ROOT)] * (BATCH - 8)
    rewards, seconds = timed(math_reward, towers, [ROOT] * BATCH)
    print(f"Eight towers in {BATCH}, with the worker's start: {seconds:.2f} s, {sum(rewards):.0f} right")
    towers = [text.replace("}}}}", "1}}}}") for text in towers]
    print(f"Eight more: {timed(math_reward, towers, [ROOT] * BATCH)[1]:.2f} s")

    problems = read(samples / "math500.jsonl")
    print(f"\nMilliseconds a batch of {BATCH}: the mean of {BATCHES} batches of new problems, after one to warm up")
    for name, rows in workloads(samples).items():
        totals = [0.0, 0.0]
        for batch in range(BATCHES + 1):
            texts, golds = zip(*rows[batch * BATCH : (batch + 1) * BATCH], strict=True)
            arguments = [[{"role": "assistant", "content": text}] for text in texts], [f"${gold}$" for gold in golds]
            for index, reward in enumerate((accuracy_reward, math_reward)):
                totals[index] += timed(reward, *arguments)[1] * (batch > 0) * 1000 / BATCHES
        print(f"{name}: TRL {totals[0]:.1f}, ours {totals[1]:.1f}, {totals[0] / totals[1]:.1f}x")

    golds = [rf"\frac{{{n}}}{{7}}" for n in range(100_000)]
    print(f"\nChecking 100,000 distinct LaTeX golds: {timed(unreadable_golds, math_reward, golds)[1]:.2f} s")
    votes = [boxed(boxed_answers(problems[n % 500]["solution"])[-1]) for n in range(4096)]
    print(f"Voting on 4,096 samples of MATH-500's answers: {timed(vote_labels, math_reward, votes)[1]:.2f} s")


def accuracy(samples, others=50):
    problems = read(samples / "math500.jsonl")
    answers = [row["answer"] for row in problems]
    olympiad = [row["final_answer"][0] for row in read(samples / "olympiadbench.jsonl")]
    examples = json.loads((samples / "olympiadbench_scoring_examples.json").read_text(encoding="utf-8"))
    pairs = [(row["GT"], given) for row in examples for given in row["Ans"] if "precision" not in given]
    checks = {
        "MATH-500 golds": [(boxed(gold), gold, 1) for gold in answers],
        "MATH-500 worked solutions": [(row["solution"], row["answer"], 1) for row in problems],
        "OlympiadBench golds": [(boxed(gold), gold, 1) for gold in olympiad],
        "OlympiadBench pairs": [(boxed(given["answer"]), gold, given["equal"]) for gold, given in pairs],
        "GSM8K labels": gsm8k_solutions(samples),
    }
    if (samples / "grader_cases.jsonl").exists():  # the one file that is not public
        cases = [row for row in read(samples / "grader_cases.jsonl") if not row["policy_choice"]]
        checks["Grader cases"] = [(row["completion"], row["gold"], row["expected"]) for row in cases]
    for name, rows in checks.items():
        texts, golds, labels = zip(*rows, strict=True)
        agreed = sum(reward == label for reward, label in zip(math_reward(texts, golds), labels, strict=True))
        print(f"{name}: {agreed} of {len(rows)}")

    distinct, draw = sorted({*answers, *olympiad}), random.Random(0)
    mismatched = [(gold, other) for gold in distinct for other in draw.sample(distinct, others) if other != gold]
    rewards = math_reward([boxed(other) for _, other in mismatched], [gold for gold, _ in mismatched])
    print(f"\nAccepted {sum(rewards):.0f} of {len(mismatched)} pairs of one problem's gold and another's:")
    for (gold, other), reward in zip(mismatched, rewards, strict=True):
        if reward:
            print(f"  {other}  for  {gold}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "accuracy", "processor"])
    folder = os.environ.get("TRL_EXT_SAMPLE_DATA")
    parser.add_argument("--samples", type=Path, default=folder, required=folder is None)
    options = parser.parse_args()
    {"speed": speed, "accuracy": accuracy, "processor": processor}[options.measure](options.samples)
