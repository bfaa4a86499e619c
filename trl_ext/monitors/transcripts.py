"""Episodes as plain text, for a person to read."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import indent

from trl_ext.collect.episode import Episode
from trl_ext.errors import safe_text

_SHOWN = 4


def write_samples(path: Path, episodes: Sequence[Episode]) -> None:
    """The best, the worst, some between, and one that failed."""
    ranked = sorted((e for e in episodes if not e.failure), key=lambda e: -(e.reward or 0))
    places = sorted({(len(ranked) - 1) * step // (_SHOWN - 1) for step in range(_SHOWN)}) if ranked else []
    chosen = [ranked[place] for place in places] + [e for e in episodes if e.failure][:1]
    text = safe_text("\n\n".join(map(_transcript, chosen)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def _transcript(episode: Episode) -> str:
    facts = [episode.name, f"seed {episode.seed}", "failed" if episode.failure else f"return {episode.reward:g}"]
    facts += ["success" if episode.info.get("success") else None, "ran out of tokens" if episode.overflowed else None]
    parts = [(message["role"], message["content"]) for message in episode.opening]
    for number, turn in enumerate(episode.turns, start=1):
        parts += [(f"model, turn {number}", turn.prefill + turn.reply)]
        parts += [(f"environment, reward {turn.reward:g}", turn.observation)]
        parts += [("inserted", turn.insertion)] if turn.insertion else []
    if episode.failure:
        parts[len(parts) - bool(episode.turns) :] = [("failure", episode.failure)]
    # Indented, a message cannot pass for a heading.
    body = [f"[{heading}]\n{indent(text, '    ')}" for heading, text in parts]
    return "\n".join([f"=== {', '.join(filter(None, facts))} ===", *body])
