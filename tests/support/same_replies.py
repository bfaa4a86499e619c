"""Compares an evaluation in training with `trl-ext eval`."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from harness import build

from trl_ext.cli import main
from trl_ext.data import load_problems

REPLIES = {}


def parity(prompts, completions, completion_ids, answer, **_):
    REPLIES.update(zip(map(str, prompts), zip(completion_ids, map(str, completions), strict=True), strict=True))
    pairs = zip(completions, answer, strict=True)
    return [float(sum(map(ord, reply[0]["content"])) % 2 == int(gold)) for reply, gold in pairs]


def assert_same_replies_and_scores(model, options, flags):
    """`options` are the trainer's, and must make it greedy. `flags` choose the command's sampler."""
    Dataset.from_list([{"question": f"{n}+{n**4}=", "answer": str(n % 2)} for n in range(8)]).to_json("sums.jsonl")
    rows = load_problems("sums.jsonl")
    REPLIES.clear()
    held_out = {"dataset": rows, "eval_dataset": rows, "num_generations_eval": 1, "per_device_eval_batch_size": 3}
    metrics = build(model, reward_funcs=parity, **held_out, **options).trainer.evaluate()
    in_training = REPLIES.copy()
    REPLIES.clear()

    command = f"eval --model_name_or_path {model} --dataset_name sums.jsonl --reward same_replies:parity --output_dir e"
    main(f"{command} --temperature 0 --num_samples 1 --max_completion_length 10 {flags}".split())
    assert in_training == REPLIES
    assert (len(REPLIES), len({text for _, text in REPLIES.values()}) > 1) == (8, True)
    (scores,) = json.loads(Path("e/results.json").read_text())["datasets"].values()
    for name in ("pass@1", "reward"):
        assert 0 < metrics[f"eval_{name}"] == pytest.approx(scores["metrics"][name]["value"])
