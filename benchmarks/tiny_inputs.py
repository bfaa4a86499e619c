"""A model too small to hide any cost of ours, and files of public text for it, at any size.

It imports neither torch nor transformers, whose time and memory belong to the job that needs them.
"""

import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

WIDTH, VOCABULARY, CONTEXT = 32, 2048, 32_768
PROMPTS_PER_STEP = 4
SAMPLES = os.environ.get("TRL_EXT_SAMPLE_DATA")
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


@dataclass(frozen=True)
class Inputs:
    """Each is written into `folder` when it is first asked for."""

    folder: Path
    samples: Path | None

    def __post_init__(self):
        if self.samples is None:
            raise SystemExit("Give `--samples` the folder of the files that docs/sample-files.md lists.")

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
