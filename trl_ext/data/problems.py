"""From a source's rows to problems, with an account of what was found and left out."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from string import ascii_lowercase
from typing import Any

from trl_ext.data import solutions
from trl_ext.data.cells import by_plain_name, cell, listed, unpacked
from trl_ext.data.chat_steps import Message
from trl_ext.data.choices import answer_letter, is_lettered, read_options, with_options
from trl_ext.data.layouts import CHATS, OPTIONS, SOLUTIONS, Columns, Layout, ask_for_prompt, find_layout, may_belong
from trl_ext.data.numbers import NumberReader
from trl_ext.data.prompts import Messages, filled_template, has_images, split_prompt, with_system_prompt
from trl_ext.errors import InputError
from trl_ext.row_files import Row, plain_name

_ROWS_FOR_LAYOUT = 500
_UNANSWERED = "with no answer, so never scored"
_SURROGATE = re.compile("[\\ud800-\\udfff]")
# What is left of `\frac`, `\beta`, `\rho`, `\tan` or `\neq` once JSON has read its backslash as an escape.
_LOST_COMMAND = re.compile(
    r"\x08[a-z]|\f(?:rac|orall|lat|box)|\r(?:ight|ho|angle|floor|ceil|m)|\n(?:eq|abla|otin|mid)\b"
    r"|\t(?:imes|ext|extbf|extit|extrm|heta|anh?|au|frac|riangle|ilde)(?![a-z])"
)
_LOST_FROM_ANSWER = re.compile(r"\n(?:[eui]|ot|eg|[lg]eq)(?![a-z])|\top?(?![a-z])")  # in prose, `u = x` may open a line
_ASSIGNMENT = re.compile(r"(?:\n(?:mid|eq|e|i)|\text) ?=")  # a line of code: none of those commands stands before `=`
_LONGEST_FORMULA = 60
_MMLU = {"question", "subject", "choices", "answer"}
_SHORTEST_LEAK = 40  # a shorter "solution" may be an answer that the question mentions
_TEXT_OR_MESSAGES = (*CHATS, "prompt", "target")
_NESTED = {*_TEXT_OR_MESSAGES, *OPTIONS, "reward_model", "golden_answers", "answers", "answer_aliases"}
_NESTED |= {"generations", "correctness_math_verify", "correctness_llama", "is_reasoning_complete"}


def readable(rows: Iterable[Row], source: str, skip: Callable[[str, str], None]) -> Iterator[Row]:
    is_empty = True
    for row in rows:
        if row.fault:
            raise InputError(f"Cannot read {row.place} of {source}: {row.fault}.")
        if row.skipped:
            skip(row.skipped, row.place)
        else:
            is_empty = False
            yield row
    if is_empty:
        raise InputError(f"{source} has no rows.")


class ProblemReader:
    def __init__(self, source: str, named: Columns, system_prompt: str | None) -> None:
        self._source, self._named, self._system_prompt = source, named, system_prompt

    def read(self, rows: Iterable[Row]) -> Iterator[dict[str, Any]]:
        self._size = 0
        self._found: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._kept: dict[str, str | None] = {}
        self._unexplained: list[str] = []
        self._numbers = NumberReader(self._named.answer_format)
        rows = readable(rows, self._source, self._leave_out)
        head = list(islice(rows, _ROWS_FOR_LAYOUT))
        self._layout: Layout = find_layout([row.values for row in head], self._named, self._source)
        for row in chain(head, rows):
            try:
                yield self._problem(row)
            except InputError as error:
                where = f"{row.place.capitalize()} of {self._source}"
                raise InputError(f"{where} {error}. Its columns are {listed(row.values)}.") from error
        self._numbers.refuse_doubts(self._source)
        if self._named.answer and self._found[_UNANSWERED] == self._size:
            raise InputError(
                f"No row of {self._source} has text or a number in `{self._layout.answer}`. Its columns are "
                f"{listed(self._kept)}. `answer_column` can name another, or a part of one, as in `gold.value`."
            )
        if self._named.trace and not any(what.startswith("traces") for what in self._found):
            raise InputError(f"No row of {self._source} has a worked solution in `{self._named.trace}`.")

    def summary(self) -> str:
        layout = self._layout
        prompts = repr(layout.template) if layout.template else f"`{layout.problem}`"
        answers = f"answers from `{layout.answer or layout.problem}`"
        if self._found[_UNANSWERED] == self._size:
            answers = "no answers, so it needs a reward of your own"
            del self._found[_UNANSWERED]
        found = [f"prompts from {prompts}", answers, *self._counts(self._found)]
        if others := [new if new == old else f"{old} as {new}" for old, new in self._kept.items() if new]:
            found.append(f"also kept: {listed(others, 12)}")
        left_out = "; ".join(self._counts(self._left_out))
        size = f"{self._size:,} problem{'s' * (self._size != 1)}"
        return f"{self._source}: {size}; {'; '.join(found)}. Left out {left_out or 'nothing'}."

    def _counts(self, counts: Counter[str]) -> list[str]:
        firsts = {what: f" (first: {place})" for what, place in self._first.items()}
        return [f"{what}: {count:,}{firsts.get(what, '')}" for what, count in counts.items()]

    def _note(self, what: str, place: str) -> None:
        self._found[what] += 1
        self._first.setdefault(what, place)

    def _leave_out(self, what: str, place: str) -> None:
        self._left_out[what] += 1
        self._first.setdefault(what, place)

    def _problem(self, row: Row) -> dict[str, Any]:
        layout, values = self._layout, self._values(row.values)
        prompt, replies = self._prompt(values)
        gold = cell(values, layout.answer) if layout.answer else None
        read = solutions.read_answers(values, layout.answer or "", gold)
        written, is_listed = read or ([], False)
        answers, worked = self._final_answers(values, written, replies)
        if self._has_lost_latex(prompt[-1]["content"], written, answers, row.place):
            answers = []
        trace = self._trace(values, worked, replies, answers, row.place)
        if trace and len(trace) >= _SHORTEST_LEAK and any(trace.strip() in message["content"] for message in prompt):
            raise InputError("has its worked solution within its prompt. Name the bare question in `prompt_column`")

        problem: dict[str, Any] = {"prompt": with_system_prompt(prompt, self._system_prompt)}
        if options := self._options(values, answers):
            prompt[-1]["content"] = with_options(prompt[-1]["content"], list(options.values()))
            is_index = layout.answer == "answer_index" or values.keys() == _MMLU
            first = self._numbers.first_index(answers, options, is_index, row.place)
            answers = [answer_letter(each, options, first) for each in answers]
            self._found["multiple choice" if first is None else f"multiple choice, by an index from {first}"] += 1
        elif not worked or self._named.answer_format:
            answers = [self._numbers.read(each, row, layout.is_published) for each in answers]
        if answers:
            problem["answer"] = answers[0]
        else:
            self._note(_UNANSWERED, row.place)
        if read is None and layout.answer == "answer":
            problem["source_answer"] = gold
        used = (*OPTIONS, *layout.letters.values()) if options else ()
        problem |= self._other_columns(row.values, prompt[-1]["content"], used)
        if options:
            problem["options"] = list(options.values())
        if (is_listed and not worked) or values.get("answer_aliases") is not None:
            aliases, _ = solutions.read_answers({}, "answer_aliases", values.get("answer_aliases")) or ([], False)
            problem["answer_aliases"] = list(dict.fromkeys(answers and answers + aliases))[1:]
            if problem["answer_aliases"]:
                self._found["with several acceptable answers"] += 1
        if trace:
            problem["trace"] = trace
        self._size += 1
        return problem

    def _other_columns(self, row: Mapping[str, Any], question: str, options: Sequence[str]) -> dict[str, Any]:
        layout = self._layout
        for column in row:
            if column not in self._kept:
                self._kept[column] = layout.kept_name(column)
                self._unexplained += [column] * layout.is_unexplained(plain_name(column))
        others = {plain_name(column): row.get(column) for column in self._unexplained}
        if parts := [name for name in others if name not in options and may_belong(name, others[name], question)]:
            names, hint = "` and `".join(parts), ask_for_prompt(*parts, layout.problem)
            raise InputError(f"has text in `{names}` that may belong to the problem in `{layout.problem}`. {hint}")
        return {kept: value for column, value in row.items() if (kept := self._kept[column])}

    def _has_lost_latex(self, question: str, written: list[str], answers: list[str], place: str) -> bool:
        """Whether the gold has. The user can mend a JSON file; other sources were damaged before they were saved."""
        short = " ".join([answer for answer in answers if len(answer) <= _LONGEST_FORMULA])
        whole, short = _ASSIGNMENT.sub("", " ".join(written)), _ASSIGNMENT.sub("", short)
        lost = _LOST_COMMAND.search(whole) or _LOST_FROM_ANSWER.search(short)
        if lost and self._source.lower().endswith((".json", ".jsonl")):
            command = json.dumps(lost[0])[1:-1]
            raise InputError(f"has {command} with one backslash, which JSON reads as an escape. Write \\{command}")
        if lost or _LOST_COMMAND.search(question):
            self._note(r"with damaged LaTeX, since JSON needs \\frac for \frac", place)
        return bool(lost)

    def _values(self, row: Mapping[str, Any]) -> dict[str, Any]:
        values = by_plain_name(row)
        if len(values) < len(row):
            layout = self._layout
            for name in (layout.problem, layout.answer, *layout.traces):
                same = [column for column in row if plain_name(column) == name and row[column] is not None]
                if len(same) > 1:
                    raise InputError(f"has both `{same[0]}` and `{same[1]}`. Remove or rename one")
                values |= {plain_name(column): row[column] for column in same}
        for name in _NESTED.intersection(values):
            values[name] = unpacked(name, values[name], may_be_text=name in _TEXT_OR_MESSAGES)
        if "is_multiple_answer" in values:  # OlympiadBench
            lists = [name for name in ("final_answer", "solution") if str(values.get(name)).startswith(("['", '["'))]
            values |= {name: unpacked(name, values[name], may_be_text=False) for name in lists}
        return values

    def _prompt(self, values: dict[str, Any]) -> tuple[Messages, list[Message]]:
        column, template = self._layout.problem, self._layout.template
        if has_images(values):
            raise InputError("has an image, and trl-ext reads text only. Remove the rows that need their pictures")
        value = filled_template(template, values) if template else cell(values, column)
        prompt, replies = split_prompt(value, column in CHATS)
        if not any(message["content"].strip() for message in prompt if message["role"] != "system"):
            raise InputError(f"has no problem in `{column}`: it is empty. Fill it in or remove the row")
        if not (text := "".join([message["content"] for message in prompt])).isascii() and _SURROGATE.search(text):
            raise InputError(f"has half of a Unicode character in `{column}`, as when text is cut short. Remove it")
        if column == "question" and "is_multiple_answer" in values and values.get("context"):  # OlympiadBench
            prompt[-1]["content"] = f"{values['context']}\n\n{prompt[-1]['content']}"
        elif column == "question" and "equation" in values and values.get("body"):  # SVAMP
            prompt[-1]["content"] = f"{values['body']} {prompt[-1]['content']}"
        elif column == "instruction" and values.get("input"):  # Alpaca
            prompt[-1]["content"] += f"\n\n{values['input']}"
        if column in CHATS and prompt[0]["role"] != "system" and isinstance(values.get("system"), str):  # ShareGPT
            prompt = with_system_prompt(prompt, values["system"] or None)
        return prompt, replies

    def _final_answers(
        self, values: dict[str, Any], written: list[str], replies: list[Message]
    ) -> tuple[list[str], str | None]:
        """Also the worked solution that they came out of."""
        column = self._layout.answer
        if column is None:
            answer = solutions.answer_of_chat(replies) if replies else None
            return [answer] if answer else [], None
        if written and (worked := solutions.split_worked_answer(written[0])):
            return [worked[0]], worked[1]
        if written and column in (*SOLUTIONS, *self._layout.traces) and not solutions.is_bare_answer(written[0]):
            answer = solutions.answer_within(written[0], values)
            if answer or self._named.answer is None:
                return [answer] if answer else [], written[0]
        return written, None

    def _trace(
        self, values: dict[str, Any], worked: str | None, replies: list[Message], answers: list[str], place: str
    ) -> str | None:
        layout = self._layout
        present = layout.traces if self._named.trace else filter(values.get, layout.traces)
        column = next((name for name in present if name != layout.answer and cell(values, name)), None)
        if column:
            trace = solutions.read_trace(values, column, cell(values, column))
            if trace is None and column in ("generations", "final_trace"):
                self._leave_out("traces that are not verified and complete", place)
            elif trace and column in ("solution", "target") and not self._named.trace:
                is_answer = trace.strip("$ ") in (answer.strip("$ ") for answer in answers)
                trace = None if is_answer or (not answers and solutions.is_bare_answer(trace)) else trace
        elif self._named.trace and layout.answer not in layout.traces:
            trace = None
        else:
            column, trace = layout.answer, worked
        # A reply that never reaches the answer is a prefill or a failure, and one of several is an agent's step.
        is_solution = len(replies) == 1 and bool(answers) and answers[0] in replies[0].text
        if is_solution and not trace and not self._named.trace:
            column, trace = layout.problem, replies[0].reasoning + replies[0].text
        elif replies:
            self._leave_out("the assistant's replies after a question", place)
        if trace:
            self._found[f"traces from `{column}`"] += 1
        return trace

    def _options(self, values: dict[str, Any], answers: list[str]) -> dict[str, str]:
        for name in filter(values.get, OPTIONS):
            if options := read_options(values[name]):
                return options
            if isinstance(values[name], str) and is_lettered("".join(answers), ascii_lowercase):
                raise InputError(f"has its options as one text in `{name}`. Give a JSON list, or columns A, B, C")
        letters = self._layout.letters
        if self._layout.are_letters_options or (letters and answers and is_lettered(answers[0], letters)):
            return read_options({letter: values.get(name) for letter, name in letters.items()})
        return {}
