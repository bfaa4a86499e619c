"""The jobs that growth.py and interfaces.py time: a model too small to hide any cost of ours, on public text.

It imports neither torch nor transformers, whose time and memory belong to the job that needs them.
"""

import argparse
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

WIDTH, VOCABULARY, CONTEXT = 32, 2048, 32_768
PROMPTS_PER_STEP, REPLIES_PER_COMPLETION = 4, 4
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Size:
    prompt: int = 1
    """In GSM8K questions, of about 75 tokens each."""
    completion: int = 64
    """In tokens. A reply within an episode has a quarter as many."""
    group: int = 8
    turns: int = 3
    data: int = 2000
    """Problems, and passages to search. Slower jobs take a fixed share of it."""


def half_equal(prompts, **_):
    """Every other group has equal rewards. A random model would earn nothing, and its update would be skipped."""
    groups = [len(list(rows)) for _, rows in groupby(prompts)]
    return [float(row % 2 and not group % 2) for group, size in enumerate(groups) for row in range(size)]


def command_line(description, example):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", default="", help=f"a regular expression for the cases to run, such as '{example}'")
    folder = os.environ.get("TRL_EXT_SAMPLE_DATA")
    parser.add_argument("--samples", type=Path, default=folder, required=folder is None, help="the public sample files")
    return parser


@dataclass(frozen=True)
class Inputs:
    """Each is written into `folder` when it is first asked for."""

    folder: Path
    samples: Path

    def rows(self, name):
        return [json.loads(line) for line in (self.samples / name).read_text(encoding="utf-8").splitlines()]

    def _file(self, name, rows):
        file = self.folder / f"{name}.jsonl"
        if not file.exists():
            file.write_text("".join(f"{json.dumps(row)}\n" for row in rows()), encoding="utf-8")
        return str(file)

    @cached_property
    def _passages(self):
        questions = json.loads((self.samples / "hotpotqa_train.json").read_text(encoding="utf-8"))
        return [(title, "".join(sentences)) for row in questions for title, sentences in row["context"]]

    def problems(self, size):
        def rows():
            source = self.rows("gsm8k_train.jsonl")
            for row in range(size.data):
                n = row - PROMPTS_PER_STEP * (row // PROMPTS_PER_STEP == 1)  # the second step has something to replay
                joined = [source[(n * 31 + part) % len(source)] for part in range(max(size.prompt, 10))]
                yield {
                    "question": f"Problem {n}. " + " ".join(part["question"] for part in joined[: size.prompt]),
                    "answer": joined[0]["answer"].rpartition("#### ")[2],
                    "trace": " ".join(part["answer"] for part in joined)[: 2 * size.completion],
                }

        return self._file(f"problems-{size.prompt}-{size.completion}-{size.data}", rows)

    def corpus(self, size):
        def rows():
            for n in range(size.data):
                title, text = self._passages[n % len(self._passages)]
                yield {"title": f"{title} {n}", "text": text}

        return self._file(f"corpus-{size.data}", rows)

    def trajectories(self, size):
        """Of `size.turns` steps each. More turns make them longer, and more data makes more of them."""

        def rows():
            source = self.rows("gsm8k_train.jsonl")
            for n in range(size.data // 20):
                steps = []
                for turn in range(size.turns - 1):
                    title, text = self._passages[(n * 7 + turn) % len(self._passages)]
                    thought = " ".join(row["question"] for row in source[n + turn :][:10])[: size.completion]
                    steps.append(f"<think>{thought}</think><search>{title}</search><result>{text[:200]}</result>")
                closing = f"<think>That is enough.</think><answer>{n}</answer>"
                yield {"question": source[n]["question"], "trajectory": "".join(steps) + closing, "reward": n % 2}

        return self._file(f"trajectories-{size.completion}-{size.turns}-{size.data}", rows)

    @property
    def model(self):
        """One Llama layer, which also serves as the encoder."""
        folder = self.folder / "model"
        if not folder.exists():
            folder.mkdir()
            texts = [row["question"] + row["answer"] for row in self.rows("gsm8k_test.jsonl")]
            _write_model(folder, texts + [text for _, text in self._passages])
        return str(folder)

    def recipe(self, feature, size, output_dir, **settings):
        """Two steps of a feature of `TRAINING`. RAPO also needs `step_buffer`."""
        recipe = {
            "model_name_or_path": self.model,
            "dataset_name": self.problems(size),
            "reward_funcs": ["math", "tiny_jobs:half_equal"],
            "output_dir": str(output_dir),
            "num_generations": size.group,
            "per_device_train_batch_size": size.group,
            "gradient_accumulation_steps": PROMPTS_PER_STEP,
            "max_completion_length": size.completion,
            "max_steps": 2,
            "shuffle_dataset": False,
            "gradient_checkpointing": False,
            "use_cpu": True,
            "bf16": False,
            "dtype": "float32",
            "logging_steps": 1,
            "save_strategy": "no",
        } | TRAINING[feature]
        if "env" in recipe:
            recipe |= {"max_turns": size.turns, "max_turn_length": size.completion // REPLIES_PER_COMPLETION}
            recipe |= {"max_completion_length": CONTEXT, "gradient_accumulation_steps": PROMPTS_PER_STEP // 2}
            recipe["reward_funcs"] = ["tiny_jobs:half_equal"]
        if recipe.get("env") == "sokoban":
            del recipe["dataset_name"]
            recipe["train_size"] = size.data
        elif "env" in recipe:
            tools = {"search": {"corpus": self.corpus(size), "k": 1}, "max_result_characters": 200}
            recipe["env"] = {"name": "tools", "guide": ["search"] * (size.turns - 1), **tools}
        return recipe | settings


TRAINING = {
    "GRPO": {},
    "RL-PLUS": {"method": ["rl_plus"]},
    "RePO": {"method": ["repo"]},
    "EI": {"method": ["ei"]},
    "Dynamic sampling": {"dynamic_sampling": True},
    "Episodes": {"env": "sokoban"},
    "StarPO-S": {"env": "sokoban", "method": ["starpo"], "filter_keep_fraction": 0.5},
    "Tools": {"env": "tools"},
    "RAPO": {"env": "tools", "method": ["rapo"]},
}


def _write_model(folder, texts):
    tokenizer = ByteLevelBPETokenizer()
    special = ["<|pad|>", "<|start|>", "<|end|>"]
    tokenizer.train_from_iterator(texts, VOCABULARY, special_tokens=special, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": special[0], "eos_token": special[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"chat_template": TEMPLATE}))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"max_position_embeddings": CONTEXT, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))

    draw, layer = np.random.default_rng(0), "model.layers.0"
    rows = {f"{layer}.self_attn.{name}_proj": WIDTH for name in "qkvo"}
    rows |= {f"{layer}.mlp.{name}_proj": WIDTH for name in ("gate", "up", "down")}
    rows |= {"model.embed_tokens": VOCABULARY, "lm_head": VOCABULARY}
    weights = {name: draw.normal(0, 0.02, (count, WIDTH)) for name, count in rows.items()}
    norms = ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
    weights |= {name: np.ones(WIDTH) for name in norms}
    # One constant feature bars every token that could end a reply, so that replies have the length asked for.
    endings = [n for n in range(VOCABULARY) if re.search(r"[\n<?}]", tokenizer.decode([n], skip_special_tokens=False))]
    weights["model.embed_tokens"][:, 0], weights["lm_head"][endings, 0] = 1, -5
    weights = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
