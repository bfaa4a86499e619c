"""Finds the final answer in a reply."""

import re
from itertools import takewhile

from trl_ext.rewards.latex import unwrapped

LONGEST_ANSWER = 2000

# A box that shows nothing, or only a placeholder, repeats the question's blank or the instruction.
_FILLER = (
    r"\\(?:[hv]?phantom|hspace|rule)(?:\{(?:[^{}]|\{[^{}]*\}){0,40}\}){1,2}"
    r"|\\(?:q?quad|[lc]?dots|square|Box|[,;:!_ ])|[\s~?._]|(?i:(?:your |final ){0,2}answer(?: here)?)"
)
_BLANK = rf"\{{(?:{_FILLER}|\\(?:text|underline)\{{(?:{_FILLER})*+\}})*+\}}"
BOX = re.compile(rf"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*+(?!{_BLANK})")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^\s${}]+")
# "Between <answer> and </answer>" only repeats the instruction.
_TAGGED = re.compile(r"<answer>(?! and </)((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_MARKED_LINE = re.compile(r"[ \t]*(?:####(?!#)|A:)[ \t]*(?!Step \d)(\S.*)")
# The full stop of an initial or a title, as in John F. Kennedy and St. Louis, ends no sentence.
_SENTENCE_END = re.compile(
    r"(?<=[.?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|vs)\.)(?<!\bMrs\.)(?<!\\right\.)\s+|(?<=!) (?=[A-Z][a-z ])|\n"
)
_DISPLAY = re.compile(r"\$\$[^$]{0,2000}\$\$|\\\[[^\[]{0,2000}?\\\]")
ANNOUNCEMENT = re.compile(
    r"\b(?<!this )(?:answer|(?:correct|right|best) (?:option|choice))(?: to (?:the|this|your) (?:question|problem))?\**"
    r"(?: (?:is|are|(?:would|must|should) be)\b\**:?|:)[\s*]*(?:(?<=\n)- )?|\u7b54\u6848[\u662f\u4e3a\uff1a]+",
    re.IGNORECASE,
)
_JSON_FIELD = re.compile(r"""["'](?:final_)?answer["']: ?(?:"([^"]+)"|'([^']+)'|([-\d.]+))""", re.IGNORECASE)
_RIVAL = re.compile(r"(\S+?)[.,;]?\s+(?:(?:or|and|maybe|perhaps|the|final),? )*", re.IGNORECASE)


def boxed_answers(text: str) -> list[str]:
    r"""The contents of each complete, outermost `\boxed{...}` that is not blank."""
    answers, position = [], 0
    while box := BOX.search(text, position):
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
    return answers


def marked_answers(reply: str) -> list[str]:
    """The answers that a reply marks as such, by the most explicit marker that it uses."""
    tagged = _TAGGED.findall(reply)
    if boxed := boxed_answers("\n".join(tagged) or reply):
        return boxed
    # `####` also opens Markdown headings, so it marks an answer in the closing lines only.
    lines = (_MARKED_LINE.match(line) for line in reversed(reply.splitlines()) if line.strip())
    closing = [line[1] for line in takewhile(bool, lines) if line][::-1]
    return tagged or closing or list(map("".join, _JSON_FIELD.findall(reply)))


def sentences(text: str) -> list[str]:
    text = _DISPLAY.sub(lambda block: " ".join(block[0].split()), text)
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def announced_answers(reply: str) -> list[str]:
    """The rest of the sentence after the last "answer is", and after those that come directly before it."""
    *earlier, last = ANNOUNCEMENT.split(reply)
    if not earlier:
        return []
    rivals = (_RIVAL.fullmatch(text[:200]) for text in reversed(earlier[1:]))
    return [rival[1] for rival in takewhile(bool, rivals) if rival][::-1] + sentences(last)[:1]


def stated_answers(reply: str) -> list[str]:
    """The marked answers, or else the announced ones. `<answer>The answer is 3</answer>` is both."""
    marked = dict.fromkeys(marked_answers(reply))
    answers = [answer for text in marked for answer in announced_answers(unwrapped(text)) or [text]]
    return answers or announced_answers(reply)
