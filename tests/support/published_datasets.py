"""Local stand-ins for the Hub datasets of the benchmark presets."""

import json
from pathlib import Path

FLASHRAG = "RUC-NLPIR/FlashRAG_datasets"


SOLVED = {"problem": "?", "solution": r"It is \boxed{4}.", "answer": "4"}


ASKED = {"id": "0", "question": "?", "golden_answers": ["4", "four"], "metadata": {"type": "bridge"}}


OLYMPIAD = {"question": "?", "context": None, "solution": ["So."], "final_answer": ["4"], "is_multiple_answer": False}


CHOICE = {"question": "?", "options": ["3", "4"], "answer": "B", "answer_index": 1, "cot_content": ""}


PUBLISHED = {
    "gsm8k": ("openai/gsm8k", "main", ["train", "test"], {"question": "?", "answer": "So <<2+2=4>>4.\n#### 4"}),
    "math500": ("HuggingFaceH4/MATH-500", "default", ["test"], SOLVED),
    "olympiadbench": ("zwhe99/simplerl-OlympiadBench", "default", ["test"], OLYMPIAD),
    "minerva": ("zwhe99/simplerl-minerva-math", "default", ["test"], SOLVED),
    "aime24": ("HuggingFaceH4/aime_2024", "default", ["train"], SOLVED),
    "aime25": ("math-ai/aime25", "default", ["test"], {"problem": "?", "answer": "4"}),
    "amc23": ("math-ai/amc23", "default", ["test"], {"question": "?", "answer": "4"}),
    "mmlu_pro": ("TIGER-Lab/MMLU-Pro", "default", ["validation", "test"], CHOICE),
    "hotpotqa": (FLASHRAG, "hotpotqa", ["train", "dev"], ASKED),
    "2wiki": (FLASHRAG, "2wikimultihopqa", ["train", "dev"], ASKED),
    "musique": (FLASHRAG, "musique", ["train", "dev"], ASKED),
    "bamboogle": (FLASHRAG, "bamboogle", ["test"], ASKED),
}


def publish(name):
    """Each question is the name of its split."""
    hub_name, config, splits, row = PUBLISHED[name]
    Path(hub_name).mkdir(parents=True)
    for split in splits:
        Path(hub_name, f"{split}.jsonl").write_text((json.dumps(row).replace("?", split) + "\n") * 3)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    card = json.dumps({"configs": [{"config_name": config, "data_files": files}]})
    Path(hub_name, "README.md").write_text(f"---\n{card}\n---\n")
