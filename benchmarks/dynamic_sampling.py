"""Generated tokens to a held-out accuracy, with and without skipping, on a set where most groups are of no use.

A small transformer is first taught to copy four digits, and to reverse them only now and then. Of the training
problems, 45% ask for a copy (always right), 40% for a secret (never right) and 15% for a reversal. Those held out are
reversals.
"""

import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback

from trl_ext import DynamicSampling, GRPOTrainer, evaluate

from .studies.small_model import exact, teach, untrained
from .timing import step_config, train, with_range

ARMS = {"Plain refilling": 1.0, "Skipping, p = 0.5": 0.5, "Skipping, p = 0.25": 0.25}
TRAINING_ROWS = {"c": 90, "s": 80, "r": 30}
TARGETS, EVERY = (0.8, 0.9), 5


def digits(rng):
    return "".join(rng.choices("0123456789", k=4))


def problem(task, rng):
    text = digits(rng)
    return {"prompt": f"{task}{text}=", "answer": {"c": text, "r": text[::-1], "s": digits(rng)}[task]}


def lessons(rng):
    rows = [problem(task, rng) for task in rng.choices("crs", (3, 4, 1), k=64)]
    for row in rows:
        if row["prompt"][0] == "r":  # each digit is then right two times in three
            row["answer"] = "".join(d if rng.random() < 0.63 else digits(rng)[0] for d in row["answer"])
    return [[row["prompt"], f"{row['answer']}<eos>"] for row in rows]


def pretrain(folder):
    (model, tokenizer), rng = untrained("0123456789crs="), random.Random(0)
    teach(model, tokenizer, [lessons(rng) for _ in range(1200)], 3e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class UntilTarget(TrainerCallback):
    def __init__(self, held_out):
        self.held_out, self.curve = held_out, []

    def on_log(self, args, state, control, model, processing_class, **_):
        if state.global_step % EVERY == 0 and not control.should_training_stop:
            settings = {"num_samples": 4, "max_completion_length": 5, "batch_size": 1024, "disable_tqdm": True}
            accuracy = evaluate(model, self.held_out, reward=exact, tokenizer=processing_class, **settings)[
                "pass@1"
            ].value
            tokens = sum(log.get("tokens/generated", 0) for log in state.log_history)
            self.curve.append({"step": state.global_step, "tokens": tokens, "accuracy": accuracy})
            control.should_training_stop = accuracy >= max(TARGETS)


def learning_curve(folder, revisit_probability, seed):
    rng = random.Random(f"problems {seed}")
    rows = [problem(task, rng) for task, count in TRAINING_ROWS.items() for _ in range(count)]
    seen = {row["prompt"] for row in rows}
    watch = UntilTarget([row for _ in range(256) if (row := problem("r", rng))["prompt"] not in seen])
    settings = {"num_generations": 8, "max_completion_length": 5, "learning_rate": 2e-4, "seed": seed, "use_cpu": True}
    config = step_config(folder / "run", 199, 64, 64, False, lr_scheduler_type="constant", **settings)
    plugins = [DynamicSampling(revisit_probability=revisit_probability)]
    trainer = GRPOTrainer(str(folder / "base"), exact, config, Dataset.from_list(rows), plugins=plugins)
    useful = statistics.fmean(log["dynamic/useful"] for log in train(trainer, watch))
    return {"curve": watch.curve, "useful": useful}


def tokens_to(target, runs):
    tokens = [next((at["tokens"] for at in run["curve"] if at["accuracy"] >= target), None) for run in runs]
    if None in tokens:
        return f"not reached in {tokens.count(None)} of {len(runs)}"
    return with_range(tokens, ",.0f")


def dynamic_sampling(seeds: Sequence[int] = (1, 2, 3, 4, 5), output_dir: Path = Path("runs/dynamic_sampling")):
    """Generated tokens to a held-out accuracy, with and without skipping. Finished runs are kept in --output_dir."""
    if not (output_dir / "base/tokenizer.json").exists():
        pretrain(output_dir / "base")
    for arm, probability in ARMS.items():
        runs = []
        for seed in seeds:
            path = output_dir / f"p{probability}-seed{seed}.json"
            if not path.exists():
                path.write_text(json.dumps(learning_curve(output_dir, probability, seed)))
            runs.append(json.loads(path.read_text()))
        tokens = {f"Tokens to {target:.0%} (range)": tokens_to(target, runs) for target in TARGETS}
        yield {"Arm": arm, "Useful groups": f"{statistics.fmean(run['useful'] for run in runs):.0%}", **tokens}
