"""How soon, and how much, a real model learns."""

import tempfile
from collections.abc import Sequence
from typing import Literal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_ext
from trl_ext.data import load_problems, word_problems
from trl_ext.rewards import math_reward

from .processes import apart
from .timing import MODEL, TRAINERS, Clock, step_config, train

ARMS = {"stock": "Stock TRL, GRPO", "grpo": "trl-ext, GRPO", "rl_plus": "trl-ext, RL-PLUS"}
ROWS, GROUP_SIZE, NEW_TOKENS = 32, 4, 40


class UntilAccurate(Clock):
    """Evaluates off the clock, and in the same way for every arm."""

    def __init__(self, accuracy, held_out, every, limit):
        super().__init__()
        self.target, self.held_out, self.every, self.limit, self.curve = accuracy, held_out, every, limit, []

    def on_step_end(self, args, state, control, model, processing_class, **_):
        super().on_step_end()
        seconds = sum(step["step"] for step in self.steps)
        is_last = seconds >= self.limit or state.global_step == state.max_steps
        if state.global_step % self.every == 0 or is_last:
            problems = word_problems(self.held_out, split="test")
            settings = {"num_samples": 1, "temperature": 1.0, "max_completion_length": NEW_TOKENS, "disable_tqdm": True}
            accuracy = trl_ext.evaluate(model, problems, tokenizer=processing_class, **settings)["pass@1"].value
            self.curve.append((state.global_step, seconds, accuracy))
            control.should_training_stop = is_last or accuracy >= self.target


def learning_curve(arm, watch, model, steps, stock_micro_batch, seed):
    with tempfile.TemporaryDirectory() as output_dir:
        settings = {"num_generations": GROUP_SIZE, "max_completion_length": NEW_TOKENS, "seed": seed}
        settings |= {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 2}
        if arm == "rl_plus":
            settings["config_class"] = trl_ext.RLPlusConfig
        micro_batch = stock_micro_batch if arm == "stock" else ROWS
        config = step_config(output_dir, steps - 1, ROWS, micro_batch, **settings)
        config.model_init_kwargs = None  # bfloat16 weights would round away updates of this size
        train(TRAINERS["stock" if arm == "stock" else "ours"](model, math_reward, config, word_problems()), watch)
    return watch.curve


def time_to_accuracy(
    arms: Sequence[Literal[*ARMS]] = tuple(ARMS),
    model: str = MODEL,
    accuracy: float = 0.2,
    held_out: int = 128,
    every: int = 5,
    steps: int = 30,
    limit: float = 3600,
    stock_micro_batch: int = 4,
    seed: int = 42,
):
    """Training time to a held-out accuracy on word problems, with the quickstart's settings.

    After --every steps, each of --held_out problems is sampled once. The learning rate's schedule spans --steps. An
    arm stops after --limit seconds of training.
    """
    for arm in arms:
        watch = UntilAccurate(accuracy, held_out, every, limit)
        curve = apart(learning_curve, arm, watch, model, steps, stock_micro_batch, seed)
        _, seconds, reached = curve[-1]
        yield {
            "Trainer": ARMS[arm],
            f"Training time to {accuracy:.0%}": f"{'' if reached >= accuracy else 'not reached in '}{seconds:.0f} s",
            "Accuracy by step": ", ".join(f"{step}: {value:.0%}" for step, _, value in curve),
        }


@torch.no_grad()
def mean_logprobs(name, problems):
    """One value a problem, from the model's own forward pass."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    values = []
    for problem in problems:
        prompt = tokenizer.apply_chat_template(problem["prompt"], add_generation_prompt=True)["input_ids"]
        solution = [*tokenizer(problem["trace"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
        loss = model(torch.tensor([prompt + solution]), labels=torch.tensor([[-100] * len(prompt) + solution])).loss
        values.append(-loss)
    return torch.stack(values)


def solution_logprob(dataset: str, models: Sequence[str], size: int = 100):
    """The mean log-probability of a token of held-out worked solutions. Each model is compared with the first."""
    problems = load_problems(dataset).take(size)
    results = [mean_logprobs(name, problems) for name in models]
    for name, values in zip(models, results, strict=True):
        change = values - results[0]
        yield {
            "Model": name,
            "A token": f"{values.mean():.3f}",
            "Change (standard error)": f"{change.mean():+.3f} ({change.std() / len(change) ** 0.5:.3f})",
            "Problems on which it is higher": int((change > 0).sum()),
        }
