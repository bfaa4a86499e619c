"""Gives the many ways to write one answer a single spelling, in which each word of prose is «marked»."""

import re
from collections.abc import Callable

from trl_ext.rewards.latex import TEXT, trimmed

FUNCTIONS = r"(?:sqrt|pi|log|ln|exp|(?:arc)?(?:sin|cos|tan|cot)h?|csc)"
MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
HEDGES = r"(?:or|and|maybe|perhaps|possibly)"
SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b"

_LOWERED = str.maketrans(SUPERSCRIPTS, "0123456789-")
_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00ab\u00bb\u20ac\u00a3\u00a5\u20b9", "")
    | {"\u00d7": r"\times ", "\u00b7": r"\cdot ", "\u00f7": r"\div ", "\u00b1": r"\pm ", "\u00b0": r"^\circ "}
    | {"\u2264": r"\le ", "\u2265": r"\ge ", "\u2260": r"\ne ", "\u2248": r"\approx ", "\u2208": r"\in "}
    | {"\u03c0": r"\pi ", "\u221e": r"\infty ", "\u221a": r"\sqrt ", "\u222a": r"\cup ", "\u2205": r"\emptyset "}
    | {"\u00bd": r"\frac{1}{2}", "\u00bc": r"\frac{1}{4}", "\u00be": r"\frac{3}{4}"}
    | {"\uff0c": ",", "\u6216": " or ", "\u548c": " and ", "\u00c5": r"\AA", "\u03bc": r"\mu ", "~": " "}
)
_SIGNS = {"lt": "<", "gt": ">", "langle": "(", "rangle": ")", "lbrace": r"\{", "rbrace": r"\}", "%": "%"}
_SIGNS |= {"varnothing": r"\emptyset", "varepsilon": r"\epsilon", "varphi": r"\phi", "lg": r"\log_{10}"}
_END = r"(?![a-zA-Z])"
_STYLES = r"left|right|[bB]igg?[lr]?|displaystyle|rm|bf|bm|boldsymbol|underline|[lL]arge|boxed|fbox"
_FREE = "is|an|any|some|arbitrary|real|constant|integer|number"
_DOMAIN = r"\\in ?\\mathbb\{[RZ]\}"
# Letters side by side are a product, unless they could be spoken (but not abc) or are a common unit.
_BARE_WORD = (
    r"(?<![^ (/])(?!abc)(?=[a-zA-Z]*[aeiouAEIOU])[a-zA-Z]{3,}(?![\w(^])"
    r"|(?<![^ ])(?:or|is|in|of|to|it|we|he|[Ss]o)(?=[ ,])"
    r"|(?:(?<=\d)|(?<=\d ))(?:[ckm]m|kg|ft|m[lL]|lbs?|oz|hrs?|mph|sq|m(?=/s))\b"
)


def _marked(text: re.Match[str]) -> str:
    if re.fullmatch(r"\\math(?:rm\{[eid]\}|(?:bf|it|sf)\{[a-zA-Z]\})|\\text\{[ei]\}", text[0]):
        return f" {text[1]}"
    return re.sub(r"(?<![\\a-zA-Z«])[a-zA-Z]+", r"«\g<0>»", f" {text[1]} ")


# Applied in order.
_RULES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))": "",
    rf"\\(?:{_STYLES}){_END}\.?|\\[$!]|\\(?:(?:text)?color|[hv]?phantom)\{{[^{{}}]*\}}": "",
    f"[{SUPERSCRIPTS}]+": lambda power: f"^{{{power[0].translate(_LOWERED)}}}",
    r"(?:/?\\mathrm\{ ?\}(?:\^\{\d\})?)+\Z": "",  # what NuminaMath leaves of a unit
    r"(\\\\)|\\[,;: ]|\\q?quad": lambda space: space[1] or " ",
    r"\\[dtc](frac|binom)": r"\\\1",
    rf"\\(le|ge|ne)(?:q|qslant)?{_END}": r"\\\1 ",
    r"([<>])=": lambda sign: r"\le " if sign[1] == "<" else r"\ge ",
    rf"\\({'|'.join(_SIGNS)})": lambda name: _SIGNS[name[1]],
    r"\\mathbb ([A-Z])": r"\\mathbb{\1}",
    r"\\bar(?=\{\d+\})": r"\\overline",
    r"(?:\{|\A)([^{}]+)\\choose([^{}]+)(?:\}|\Z)": r"\\binom{\1}{\2}",
    r"(?:\{|\A)([^{}]+)\\over\b([^{}]+)(?:\}|\Z)": r"\\frac{\1}{\2}",
    r"\\begin\{(cases|aligned)\}((?:\s*\w+ ?&?=[^&,=\\]*(?:\\(?:frac|sqrt)[^&,=\\]*)*(?:\\\\)?)+)\\end\{\1\}": (
        lambda system: system[2].replace("&", "").replace(r"\\", ",")
    ),
    r"\\operatorname\{([a-z]+)\}": r"\\\1 ",
    rf"(?<![\\a-zA-Z]){FUNCTIONS}{_END}": r"\\\g<0>",
    r"\*\*": "^",
    r"\b(?:np|math)\.(?=\\)|(?<=\d)\.(?=[/*])": "",  # some golds are Python
    r"(?<![\\a-zA-Z])([a-zA-Z])\{(\([^(){}]*\))\}": r"\1\2",  # SymPy prints f{(x)}
    TEXT.pattern: _marked,
    f"(?:{TEXT.pattern})": _marked,  # again, for one within another
    _BARE_WORD: r"«\g<0>»",
    r"\s+": " ",
    r"(?<=\d) ?(?![\u767e\u5343\u4e07\u4ebf\u4ee5])[\u4e00-\u9fff]{1,4} ?\Z": "",  # a Chinese unit, but no magnitude
    r"(?<=\d) ?\\frac\{ ?(«\w+») ?\}\{ ?(«[^{}]*)\}": r" \1/\2",
    r"(10\^\{-?\d+\}) ([JKNVWCT]|m|s|Hz)\Z": r"\1 «\2»",
    # A remark that a variable ranges freely is no further answer.
    rf"[ ,(]*(?:«for» «(?:all|any|every)»|\\forall) ?«?[a-z]»? ?(?:{_DOMAIN} ?)?\)? ?\Z": "",
    rf"(([a-z]).*?)[ ,(]+(?:«(?:for|where)» )?\2 ?{_DOMAIN} ?\)?\Z": r"\1",
    rf"[ ,(]*«(?:where|for)» (?:«?(?:[a-zA-Z]|{_FREE})»? )+\)?\Z": "",
    r"\A ?«[Aa]ll» (?=[a-z] ?(?:[<>]|\\[lg]e))|\A ?«(?:[Oo]ption|[Cc]hoice)» ": "",
    r"«or» «(?:approximately|about)»": r"\\approx ",
    r"«(?:infinity|inf)»": r"\\infty ",
    r"(?<![^ (\[,=<])\+ ?(?=\\infty)": "",
    r"«percent»|«per» «cent»": "%",
    r"«(?:negative|minus)» ?": "-",
    r"«plus»": "+",
    r"\^(\{)? ?«(?:st|nd|rd|th)» ?(?(1)\})": "",
    r"(?<=\d) (?:x|«times») (?=\d)": r" \\times ",
    rf"(?<=\d) ?«({'|'.join(MAGNITUDES)})»": lambda word: rf"\times 10^{{{MAGNITUDES[word[1]]}}} ",
    rf"(?:[,;] ?)?(?:«{HEDGES}» ?)+|;": ",",
    r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree": "°",
    r"\\frac ?(\d|\{[^{}]*\}) ?(\d)": lambda parts: rf"\frac{{{parts[1].strip('{}')}}}{{{parts[2]}}}",
    r"\\frac ?(\d) ?(?=\{)": r"\\frac{\1}",
    r"\\sqrt(?: (\d+)| ?(\\pi))": r"\\sqrt{\1\2}",
    r"\A(\([^(),]+,[^()]+\))\^(\{)?(?:T|\\top)(?(2)\})\Z": r"\1",  # a column, written on one line
    r"(?<![\d.^_])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"(?<![\d.])(?<!\d )\d{1,3}(?: \d{3})+(?!\d)": lambda number: number[0].replace(" ", ""),
    # The parser takes 2(3) for a mixed number, and adds.
    r"(?<![\d_^])(\d+\)?) ?(?=\(-?(?:[\d.]+(?:/\d+)?|\\frac\{\d+\}\{\d+\})\))": r"\1\\cdot",
}
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES.items()]


def respelt(answer: str) -> str:
    text = trimmed(answer).translate(_CHARACTERS)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text.lstrip(" ,").rstrip(" .,")


def unmarked(text: str) -> str:
    return text.replace("«", "").replace("»", "")
