"""What is published on the Hub: the model, with a card that cites its methods, and none of the user's data."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import transformers.trainer
from huggingface_hub import ModelCard
from transformers.dynamic_module_utils import custom_object_save

from trl_ext.errors import printable
from trl_ext.models import adapter_base
from trl_ext.overriding import overridden
from trl_ext.plugin import Paper, Plugin

_MODEL_FILES = (
    *("generation_config.json", "model.safetensors", "model.safetensors.index.json"),
    "model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors",
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", adapter_base.FILE)
_CHECKPOINT_FILES = (
    *("trainer_state.json", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "entropy_ctrl_state.json"),
    *("pytorch_model_fsdp*", "optimizer.bin", "optimizer_0/*"),  # FSDP's
    *("global_step*/*", "latest", "zero_to_fp32.py"),  # DeepSpeed's
)
_MARKUP = re.compile(r"[^\w .,-]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is no markup


@contextmanager
def listed_uploads_only(model: Any, processor: Any) -> Iterator[None]:
    """The trainer has no setting for what it uploads, so the list is added on the way to its Hub client."""
    api = transformers.trainer.hf_api()
    upload = api.upload_folder

    def upload_listed(**options: Any) -> Any:
        # PEFT puts a blank card, with the base model's path, in each checkpoint. Only the top one is ours.
        further = _CHECKPOINT_FILES if options.get("path_in_repo") else ("README.md",)
        return upload(**options | {"allow_patterns": [*_model_patterns(model, processor), *further]})

    with overridden(api, upload_folder=upload_listed):
        yield


def _model_patterns(model: Any, processor: Any) -> list[str]:
    """The files of a tokenizer or of a model's own code can have any names, so they are saved aside to find them."""
    with TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        model.config.save_pretrained(folder)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        if base.is_remote_code():
            custom_object_save(base, folder)
        names = [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]
    for adapter in getattr(model, "peft_config", ()):
        names += [*_ADAPTER_FILES, *(f"{adapter}/{name}" for name in _ADAPTER_FILES)]
    return [*_MODEL_FILES, *map(glob.escape, names)]


def card_names(model_name: str | None, dataset_name: str | None) -> tuple[str | None, str | None]:
    """TRL's template writes these as they come, the second into a link. The first is often a folder's name."""
    return model_name and printable(model_name), dataset_name and quote(dataset_name)


def complete_card(output_dir: str, model: Any, plugins: Sequence[Plugin], base_is_local: bool) -> None:
    """Edits the card that TRL has written."""
    path = Path(output_dir, "README.md")
    card = ModelCard.load(path)
    title = f"# Model Card for {card.data.model_name}"
    card.text = card.text.replace(title, "#" + _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", title[1:]), 1)
    if base_is_local or card.data.base_model is None:
        link = f"[{card.data.base_model}](https://huggingface.co/{card.data.base_model})"
        card.text, card.data.base_model = card.text.replace(link, "a local model"), None
    if hasattr(model, "peft_config"):
        card.data.library_name = "peft"
    _credit(card, plugins)
    card.save(path)


def _credit(card: ModelCard, plugins: Sequence[Plugin]) -> None:
    if not plugins:
        return
    papers = dict.fromkeys(paper for plugin in plugins for paper in plugin.papers)
    lines = [f"- {p.method}, based on [{p.title}](https://huggingface.co/papers/{p.arxiv_id})" for p in papers]
    lines += [f"- `{type(plugin).__name__}`" for plugin in plugins if not plugin.papers]
    methods = "\n".join(["These methods were added to it with trl-ext:\n", *lines])
    citations = "".join(f"For {paper.method}, cite:\n\n```bibtex\n{_bibtex(paper)}\n```\n\n" for paper in papers)
    card.text = card.text.replace("### Framework versions", f"{methods}\n\n### Framework versions")
    card.text = card.text.replace("Cite TRL as:", f"{citations}Cite TRL as:")
    tags = (re.sub(r"\W+", "-", paper.method.lower()).strip("-") for paper in papers)
    card.data["tags"] = sorted({*card.data["tags"], *tags})


def _bibtex(paper: Paper) -> str:
    fields = {
        "title": f"{{{paper.title}}}",  # the inner braces keep its capitals
        "author": paper.authors,
        "year": f"20{paper.arxiv_id[:2]}",
        "eprint": paper.arxiv_id,
        "archivePrefix": "arXiv",
    }
    body = "".join(f"    {name} = {{{value}}},\n" for name, value in fields.items())
    return f"@misc{{arxiv{paper.arxiv_id},\n{body}}}"
