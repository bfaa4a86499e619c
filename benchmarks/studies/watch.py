"""Measures pass@k on held-out problems while a model trains."""

import torch
from transformers import TrainerCallback

import trl_ext


class Watch(TrainerCallback):
    def __init__(self, budget, held_out, tokenizer, **settings):
        self.budget, self.held_out, self.tokenizer, self.evaluations = budget, held_out, tokenizer, []
        self.ks = range(1, budget.samples + 1)
        self.settings = settings | {"tokenizer": tokenizer, "reward": budget.task.reward, "env": budget.task.env}
        self.settings |= {"num_samples": budget.samples, "batch_size": 1024, "disable_tqdm": True}

    def on_step_end(self, args, state, control, model, **_):
        steps_left, updates_left = divmod(state.max_steps - state.global_step, args.steps_per_generation)
        step = self.budget.steps - steps_left
        if steps_left and not updates_left and step % (self.budget.steps // self.budget.evaluations) == 0:
            self.evaluate(model, step)

    def evaluate(self, model, step):
        passes = self.computed(model) if self.budget.task.is_pass_computed else self.sampled(model)
        self.evaluations.append({"step": step, "pass": passes})

    def sampled(self, model):
        scores = trl_ext.evaluate(model, self.held_out, **self.settings).datasets
        return {kind: [each.metrics[f"pass@{k}"].value for k in self.ks] for kind, each in scores.items()}

    def computed(self, model):
        """The mean of 1 - (1 - p)^k, where p is the chance of sampling a problem's one right completion."""
        chances = {kind: _answer_chances(model, self.tokenizer, rows) for kind, rows in self.held_out.items()}
        return {kind: [float((1 - (1 - p) ** k).mean()) for k in self.ks] for kind, p in chances.items()}


@torch.no_grad()
def _answer_chances(model, tokenizer, rows):
    """The prompts must be of one length in tokens, and so must the answers."""
    prompts, answers = (
        tokenizer(texts, add_special_tokens=False, return_tensors="pt")["input_ids"].to(model.device)
        for texts in ([row["prompt"] for row in rows], [row["answer"] + tokenizer.eos_token for row in rows])
    )
    logits = model(torch.cat([prompts, answers[:, :-1]], 1), logits_to_keep=answers.shape[1]).logits
    return logits.log_softmax(-1).gather(-1, answers[..., None]).sum((1, 2)).double().exp()
