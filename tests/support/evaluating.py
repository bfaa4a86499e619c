"""Runs `evaluate` on a few sums, and reads what it saved."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from tiny_models import make_tokenizer

from trl_ext import evaluate

ROWS = [{"prompt": f"{n}+{n * n}=", "answer": str(n % 2)} for n in range(6)]


SMALL = {"num_samples": 4, "max_completion_length": 6, "batch_size": 8}


def parity(completions, answer, **_):
    return [float(sum(map(ord, str(text))) % 2 == int(gold)) for text, gold in zip(completions, answer, strict=True)]


def run(model, dataset=ROWS, **options):
    return evaluate(model, dataset, **{"reward": parity, "output_dir": "out"} | SMALL | options)


def saved(folder="out", name="problems"):
    return [json.loads(line) for line in Path(folder, "samples", f"{name}.jsonl").read_bytes().splitlines()]


def by_problem(records, field):
    values = defaultdict(list)
    for record in records:
        values[record["problem"]].append(record.get(field))
    return list(values.values())


def greedy_replies(model, prompts, most):
    tokenizer, replies = make_tokenizer(), []
    for ids in map(tokenizer.encode, prompts):
        room = min(most, model.config.max_position_embeddings - len(ids))
        whole = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=room)
        replies.append(tokenizer.decode(whole[0, len(ids) :], skip_special_tokens=True))
    return replies
