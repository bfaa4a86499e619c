"""What is published on the Hub: the model, with a card that cites its methods, and none of the user's data."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

import transformers.trainer
import trl
from huggingface_hub import ModelCard

from trl_ext.engine.stages import Stages
from trl_ext.plugin import Paper, Plugin

NEVER_UPLOADED = (
    "trl_ext_state*",  # the replay buffer
    ".tmp*",  # what a run that is killed while saving leaves of it
    "completions/*",
    "episodes/*",
    "samples/*",  # an evaluation's, as is the next
    "problems/*",
    "step_buffer/*",
    ".step_buffer-*",
    ".vllm_lora/*",
    "training_args.bin",  # a pickle of the config, `hub_token` included
)


class PublishingTrainer(trl.GRPOTrainer):
    _stages: Stages

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # TRL asks this when it writes the card. By then the folder may be gone, and its path pass for a Hub id.
        self._base_is_local = os.path.isdir(self.model.config.name_or_path)

    @override
    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with _filtered_uploads():
            return super().push_to_hub(*args, **kwargs)

    @override
    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with _filtered_uploads():
            super()._push_from_checkpoint(checkpoint_folder)

    @override
    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        super().create_model_card(model_name, dataset_name, tags)
        if not self.is_world_process_zero():
            return
        path = Path(self.args.output_dir, "README.md")
        card = ModelCard.load(path)
        if self._base_is_local or card.data.base_model is None:
            link = f"[{card.data.base_model}](https://huggingface.co/{card.data.base_model})"
            card.text, card.data.base_model = card.text.replace(link, "a local model"), None
        if hasattr(self.model, "peft_config"):
            card.data.library_name = "peft"
        _credit(card, self._stages.plugins)
        card.save(path)


@contextmanager
def _filtered_uploads() -> Iterator[None]:
    """The trainer has no setting for what it uploads, so the patterns are added on the way to its Hub client."""
    api = transformers.trainer.hf_api()
    upload = api.upload_folder

    def filtered(*, ignore_patterns: Sequence[str] = (), **kwargs: Any) -> Any:
        ignored = [*ignore_patterns, *(depth + pattern for pattern in NEVER_UPLOADED for depth in ("", "*/"))]
        # Only the top card is ours. PEFT puts a blank one, with the base model's path, beside each saved adapter.
        ignored.append("README.md" if kwargs.get("path_in_repo") else "*/README.md")
        return upload(ignore_patterns=ignored, **kwargs)

    api.upload_folder = filtered
    try:
        yield
    finally:
        api.upload_folder = upload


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
