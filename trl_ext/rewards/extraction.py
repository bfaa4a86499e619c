"""Finds the final answer in a reply."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s${}]+")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_MARKED_LINE = re.compile(r"^(?:####|A:)[ \t]*(\S.*)$", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_DISPLAY = re.compile(r"\$\$[^$]{0,2000}\$\$|\\\[[^\[]{0,2000}?\\\]")
_ANNOUNCEMENT = re.compile(r"\banswer\**(?: is:?|:)[\s*]*", re.IGNORECASE)


def boxed_answers(text: str) -> list[str]:
    r"""The contents of each complete, outermost, non-empty `\boxed{...}`."""
    answers, position = [], 0
    while box := _BOX.search(text, position):
        position = box.end()
        if not text.startswith("{", position):
            answers += _UNBRACED.findall(text, position, position + 100)[:1]  # MATH has a few like `\boxed 2`
            continue
        depth = 0
        for brace in _BRACE.finditer(text, position):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                answers.append(text[position + 1 : brace.start()])
                position = brace.end()
                break
        else:
            break
    return [answer for answer in answers if answer.strip()]


def visible_reply(text: str) -> str:
    """What follows the reasoning. Reasoning that never closes has given no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked_answers(reply: str) -> list[str]:
    """The answers that a reply marks as such, by the most explicit marker that it uses."""
    tagged = _TAGGED.findall(reply)
    if boxed := boxed_answers("\n".join(tagged) or reply):
        return boxed
    # `####` also opens Markdown headings, so it marks an answer on the last line only.
    return tagged or _MARKED_LINE.findall(reply.rstrip().rpartition("\n")[2])


def closing_statements(reply: str) -> tuple[str, str]:
    """What follows the last "answer is" up to the sentence's end, and the last sentence with mathematics in it."""
    reply = _DISPLAY.sub(lambda block: " ".join(block[0].split()), reply)
    *before, after = _ANNOUNCEMENT.split(reply)
    announced = _SENTENCE_END.split(after, maxsplit=1)[0] if before else ""
    return announced, next((s for s in reversed(_SENTENCE_END.split(reply)) if has_mathematics(s)), "")


def has_mathematics(text: str) -> bool:
    return bool(re.search(r"\d|\$|\\[(\[]", text))
