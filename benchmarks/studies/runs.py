"""Pre-trains base models and trains arms. Each result is kept under a hash of its data and design, not of the code."""

import copy
import hashlib
import json
import random
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from tempfile import TemporaryDirectory

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback

import trl_ext
from trl_ext.atomic_write import atomic_write
from trl_ext.methods.rapo.buffer import write_buffer

from .small_model import teach, untrained
from .study import GROUP_SIZE, Arm
from .task import END
from .watch import Watch

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Runs:
    def __init__(self, folder):
        self.folder, self.base = folder, cache(self._base)

    def untrained(self, budget, seed, part):
        return self.result(replace(budget, steps=0), Arm(), 0, seed, part)

    def result(self, budget, arm, rate, seed, part):
        """The training logs, and pass@k on the problems of `part` at each evaluation."""
        base = self.base(budget.task)
        rows, held_out = _problems(budget, seed, part)
        tokenizer = AutoTokenizer.from_pretrained(base)
        length = len(tokenizer.tokenize(budget.task.longest_completion)) + 1
        limits = {"max_completion_length": length, **budget.task.episode_settings(tokenizer)}
        facts = base.name, vars(budget) | {"task": limits}, arm, rate, seed, rows, held_out
        path = self.folder / "results" / f"{_digest(facts)}.json"
        if not path.exists():
            model = AutoModelForCausalLM.from_pretrained(base)
            watch = Watch(budget, held_out, tokenizer, seed=seed, **limits)
            logs = _train(model, tokenizer, budget, arm, rate, seed, rows, limits, watch)
            watch.evaluate(model, budget.steps)
            path.parent.mkdir(exist_ok=True)
            with atomic_write(path) as draft:
                draft.write_text(json.dumps({"evaluations": watch.evaluations, "logs": logs}))
        return json.loads(path.read_text())

    def _base(self, task):
        plan = task.pretraining
        # The first lessons stand for the rest, which are slow to draw.
        facts = plan, task.tokens, _lessons(task, steps=8)
        folder = self.folder / f"{type(task).__name__.lower()}-{_digest(facts)}"
        if not folder.exists():
            model, tokenizer = _named(plan.model) if plan.model else untrained(task.tokens)
            tokenizer.chat_template = PLAIN_TEMPLATE
            _teach(model, tokenizer, _lessons(task, plan.steps), plan.rate)
            for each in (model, tokenizer):
                each.save_pretrained(folder.with_suffix(".partial"))
            folder.with_suffix(".partial").replace(folder)
        return folder


def _lessons(task, steps):
    rng = random.Random(0)
    return [[task.lesson(rng) for _ in range(task.pretraining.lessons_per_step)] for _ in range(steps)]


@cache
def _problems(budget, seed, part):
    rng = random.Random(f"problems {seed}")
    kinds = islice(cycle(budget.kinds), budget.training_problems)
    rows = [budget.task.problem(kind, "train", rng) for kind in kinds]
    count = budget.held_out_problems
    return rows, {kind: [budget.task.problem(kind, part, rng) for _ in range(count)] for kind in budget.kinds}


def _train(model, tokenizer, budget, arm, rate, seed, rows, limits, watch):
    supervised_steps = round(arm.supervised * budget.steps)
    if supervised_steps:
        lessons = cycle([row["prompt"], row["trace"] + END] for row in rows)
        batches = [list(islice(lessons, budget.problems_per_step)) for _ in range(supervised_steps)]
        _teach(model, tokenizer, batches, rate)
    if supervised_steps == budget.steps:
        return []
    updates = arm.settings.get("steps_per_generation", 1)
    rows_per_update, steps = GROUP_SIZE * budget.problems_per_step // updates, budget.steps - supervised_steps
    with TemporaryDirectory() as scratch:
        settings = {
            **{"num_generations": GROUP_SIZE, "per_device_train_batch_size": rows_per_update},
            **{"max_steps": steps * updates, "learning_rate": rate, "lr_scheduler_type": "constant"},
            **{"use_cpu": not torch.cuda.is_available(), "bf16": False, "gradient_checkpointing": False},
            **{"seed": seed, "logging_steps": updates, "save_strategy": "no", "disable_tqdm": True},
            **limits,
            **arm.settings,
        }
        options = {"plugins": copy.deepcopy(arm.plugins), "env": budget.task.env, "callbacks": [watch]}
        if arm.preset == "RAPO":
            settings["step_buffer"] = _step_buffer(map(budget.task.trajectory, rows), tokenizer, scratch)
        if arm.preset == "GRPO" and budget.task.env:
            loop = {name: settings.pop(name) for name in budget.task.episode_settings(tokenizer)}
            options["episodes"] = trl_ext.EpisodeConfig(**loop)
        config = getattr(trl if arm.preset == "GRPO" else trl_ext, f"{arm.preset}Config")(scratch, **settings)
        trainer = getattr(trl_ext, f"{arm.preset}Trainer")(
            model, budget.task.reward, config, Dataset.from_list(rows), processing_class=tokenizer, **options
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [log for log in trainer.state.log_history if "reward" in log]


def _step_buffer(trajectories, tokenizer, scratch):
    """Its encoder is a mean of random token vectors, since the usual one would cost more than the policy."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    vectors = torch.randn(len(tokenizer), 64, generator=torch.Generator().manual_seed(0))
    encoder = SentenceTransformer(modules=[StaticEmbedding(copy.deepcopy(tokenizer), vectors)], device="cpu")
    encoder.save(f"{scratch}/encoder", create_model_card=False)
    write_buffer(list(trajectories), f"{scratch}/steps", f"{scratch}/encoder")
    return f"{scratch}/steps"


def _named(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer


def _teach(model, tokenizer, batches, rate):
    end = tokenizer.eos_token
    teach(model, tokenizer, [[[text.replace(END, end) for text in each] for each in batch] for batch in batches], rate)


def _digest(facts):
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
