"""Prints the mean log-probability that models give to each token of held-out worked solutions.

python benchmarks/solution_logprob.py gsm8k_test.jsonl HuggingFaceTB/SmolLM2-135M-Instruct runs/rl_plus
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_ext.data import load_problems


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("models", nargs="+", help="each is compared with the first")
    parser.add_argument("--size", type=int, default=100)
    options = parser.parse_args()

    problems = load_problems(options.dataset).take(options.size)
    results = [mean_logprobs(name, problems) for name in options.models]
    for name, values in zip(options.models, results, strict=True):
        change = values - results[0]
        print(
            f"{name}: {values.mean():.3f} a token; change {change.mean():+.3f} "
            f"(standard error {change.std() / len(change) ** 0.5:.3f}), higher on {int((change > 0).sum())} problems"
        )


if __name__ == "__main__":
    main()
