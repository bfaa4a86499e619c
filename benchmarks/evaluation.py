"""`trl-ext eval` beside a script that calls batched `generate`."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from .jobs import flags
from .processes import run, run_python


def with_generate(output, name, dataset, count, num_samples, batch_size, max_completion_length, temperature):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from trl_ext.data import load_problems
    from trl_ext.models.support import has_fast_bfloat16
    from trl_ext.rewards import math_reward

    torch.manual_seed(0)
    dtype = "bfloat16" if has_fast_bfloat16(use_cpu=not torch.cuda.is_available()) else "float32"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    problems, tokens = load_problems(dataset, held_out=True).take(count), 0
    for batch in problems.iter(batch_size // num_samples):
        chat = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(batch["prompt"], **chat).to(model.device)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
        ids = model.generate(
            **inputs, **sampling, num_return_sequences=num_samples, max_new_tokens=max_completion_length
        )[:, inputs["input_ids"].size(1) :]
        answers = [answer for answer in batch["answer"] for _ in range(num_samples)]
        math_reward(tokenizer.batch_decode(ids, skip_special_tokens=True), answers)
        tokens += sum([*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id) for row in ids.tolist())
    output.write_text(str(tokens / count / num_samples))


def evaluation(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dataset: str = "gsm8k",
    problems: int = 8,
    num_samples: int = 16,
    batch_size: int = 64,
    max_completion_length: int = 256,
    temperature: float = 0.6,
):
    """Times `trl-ext eval` and a script that calls batched `generate`, with their start-up and grading."""
    shared = {"num_samples": num_samples, "batch_size": batch_size, "temperature": temperature}
    shared["max_completion_length"] = max_completion_length
    with tempfile.TemporaryDirectory() as folder:
        own = flags(model_name_or_path=model, dataset_name=dataset, eval_size=problems, output_dir=folder, **shared)
        ours, _ = run(sys.executable, "-m", "trl_ext.cli", "eval", *own)
        (facts,) = json.loads(Path(folder, "results.json").read_text())["datasets"].values()
        output = Path(folder, "tokens")
        stock, _ = run_python(partial(with_generate, output, model, dataset, problems, **shared))
        sides = {"A script with batched `generate`": (stock, float(output.read_text()))}
    for command, (seconds, tokens) in (sides | {"`trl-ext eval`": (ours, facts["mean_tokens"])}).items():
        yield {"Command": command, "Time": f"{seconds:.0f} s", "Mean tokens a sample": f"{tokens:.0f}"}
    yield {"Command": "Speed-up", "Time": f"**{stock / ours:.1f}x**"}
