"""Training time to a held-out accuracy on word problems: stock GRPO, and the quickstart's RL-PLUS with its settings."""

import argparse
import tempfile

import trl
from timing import Clock, apart, step_config
from transformers import PrinterCallback

import trl_ext
from trl_ext.data import word_problems
from trl_ext.rewards import math_reward

ARMS = {"stock": "Stock TRL, GRPO", "grpo": "trl-ext, GRPO", "rl_plus": "trl-ext, RL-PLUS"}
ROWS, GROUP_SIZE, NEW_TOKENS = 32, 4, 40


class UntilAccurate(Clock):
    """Evaluates off the clock, and in the same way for every arm."""

    def __init__(self, options):
        super().__init__()
        self.options, self.curve = options, []

    def on_step_end(self, args, state, control, model, processing_class, **_):
        super().on_step_end()
        seconds = sum(step["step"] for step in self.steps)
        is_last = seconds >= self.options.limit or state.global_step == state.max_steps
        if state.global_step % self.options.every == 0 or is_last:
            problems = word_problems(self.options.held_out, split="test")
            settings = {"num_samples": 1, "temperature": 1.0, "max_completion_length": NEW_TOKENS, "disable_tqdm": True}
            accuracy = trl_ext.evaluate(model, problems, tokenizer=processing_class, **settings)["pass@1"].value
            self.curve.append((state.global_step, seconds, accuracy))
            control.should_training_stop = is_last or accuracy >= self.options.accuracy


def run(arm, options):
    watch = UntilAccurate(options)
    with tempfile.TemporaryDirectory() as output_dir:
        settings = {"num_generations": GROUP_SIZE, "max_completion_length": NEW_TOKENS, "seed": options.seed}
        settings |= {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 2}
        if arm == "rl_plus":
            settings["config_class"] = trl_ext.RLPlusConfig
        micro_batch = options.stock_micro_batch if arm == "stock" else ROWS
        config = step_config(output_dir, options.steps - 1, ROWS, micro_batch, **settings)
        config.model_init_kwargs = None  # bfloat16 weights would round away updates of this size
        trainer_class = trl.GRPOTrainer if arm == "stock" else trl_ext.GRPOTrainer
        trainer = trainer_class(options.model, math_reward, config, word_problems(), callbacks=[watch])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return watch.curve


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--accuracy", type=float, default=0.2)
    parser.add_argument("--held_out", type=int, default=128, help="problems, each sampled once")
    parser.add_argument("--every", type=int, default=5, help="steps between evaluations")
    parser.add_argument("--steps", type=int, default=30, help="of the learning-rate schedule")
    parser.add_argument("--limit", type=float, default=3600, help="seconds of training after which an arm stops")
    parser.add_argument("--stock_micro_batch", type=int, default=4, help="ours is the quickstart's")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args(argv)

    print(f"| Trainer | Training time to {options.accuracy:.0%} | Accuracy by step |\n|---|---|---|")
    for arm in options.arms:
        curve = apart(run, arm, options)
        _, seconds, accuracy = curve[-1]
        time = f"{seconds:.0f} s" if accuracy >= options.accuracy else f"not reached in {seconds:.0f} s"
        print(f"| {ARMS[arm]} | {time} | {', '.join(f'{step}: {value:.0%}' for step, _, value in curve)} |", flush=True)


if __name__ == "__main__":
    main()
