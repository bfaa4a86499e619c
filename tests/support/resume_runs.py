"""What the resume tests share."""

import torch
from harness import train
from methods import OPTIONS

# Two problems a generation, which serves four optimizer steps. On four problems, an epoch has eight.
MID_CYCLE = {
    "steps_per_generation": 2,
    "gradient_accumulation_steps": 1,
    "num_iterations": 2,
    "max_steps": 14,
    "shuffle_dataset": True,
    "optim": "adamw_torch",
    "learning_rate": 0.003,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "save_strategy": "steps",
    "save_steps": 1,
}
NO_SAVES = {"save_strategy": "no"}


def options_of(method, **options):
    return MID_CYCLE | options | OPTIONS[method]()


def weights(result):
    return {name: weight.detach() for name, weight in result.trainer.model.named_parameters()}


def assert_identical(actual, expected, label=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{label}: {text}")


def assert_resumes_exactly(model, make_options, steps):
    """`make_options` is called for each run, since plugins have state."""
    unbroken = train(model, **make_options())
    later = unbroken.gradients[min(steps) :] or unbroken.gradients
    assert any(gradient.any() for step in later for gradient in step.values()), "zero gradients prove nothing"
    for step in steps:
        resumed = train(model, resume=f"out/checkpoint-{step}", **make_options() | NO_SAVES)
        assert len(resumed.gradients) == len(unbroken.gradients) - step
        assert_identical(weights(resumed), weights(unbroken), f"from step {step}")
        assert_identical(*([plugin.state_dict() for plugin in run.trainer.plugins] for run in (resumed, unbroken)))
        assert resumed.logs[-1]["effective_steps"] == unbroken.logs[-1]["effective_steps"]
