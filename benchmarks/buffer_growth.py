"""Times RePO's step as its buffer grows. The model is tiny, so that it hides no cost of the buffer's.

python benchmarks/buffer_growth.py
"""

import argparse
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PrinterCallback, TrainerCallback

from trl_ext import Group, Problem, RePOConfig, RePOTrainer, Rollout
from trl_ext.data import word_problems

GROUP_SIZE, TOKENS = 8, 32


class Clock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def measure(tokenizer, stored_problems, steps, output_dir):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = RePOConfig(
        output_dir,
        use_cpu=True,
        bf16=False,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=4 * GROUP_SIZE,
        max_completion_length=4,
        max_steps=steps + 1,
        save_strategy="no",
        disable_tqdm=True,
    )
    clock = Clock()

    def reward(completions, **kwargs):
        return [float(row % 2) for row in range(len(completions))]

    trainer = RePOTrainer(model, reward, config, word_problems(4), processing_class=tokenizer, callbacks=[clock])
    trainer.remove_callback(PrinterCallback)
    [replay] = trainer.plugins
    trained = torch.ones(TOKENS, dtype=torch.bool)
    rollouts = (Rollout((1,), torch.arange(TOKENS), trained, 1.0, old_logps=torch.zeros(TOKENS)),) * GROUP_SIZE
    replay.record([Group(Problem({"id": number}, (1,)), rollouts) for number in range(stored_problems)])
    trainer.train()
    return torch.tensor(clock.ends, dtype=torch.float64).diff().tolist(), len(replay.buffer), replay.buffer.tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", padding_side="left")
    print("| Problems stored | Buffer | Median step (quartiles) |\n|---|---|---|")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as output_dir:
            seconds, problems, tokens = measure(tokenizer, size, options.steps, output_dir)
        low, median, high = (1000 * value for value in statistics.quantiles(seconds))
        print(f"| {problems:,} | {tokens * 8 / 1e6:.0f} MB | {median:.0f} ms ({low:.0f} to {high:.0f}) |", flush=True)


if __name__ == "__main__":
    main()
