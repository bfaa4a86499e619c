"""From a source's rows to problems, with an account of what was found and left out."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from trl_ext.data import solutions
from trl_ext.data.cells import unpacked
from trl_ext.data.chat_steps import Message
from trl_ext.data.choices import answer_letter, is_lettered, read_options, with_options
from trl_ext.data.layouts import CHATS, OPTIONS, SOLUTIONS, Columns, Layout, cell, find_layout
from trl_ext.data.prompts import Messages, split_prompt, with_system_prompt
from trl_ext.data.rows import Row, by_plain_name, listed, plain_name
from trl_ext.errors import InputError

_ROWS_FOR_LAYOUT = 500
_UNANSWERED = "with no answer, so never scored"
_SURROGATE = re.compile("[\\ud800-\\udfff]")
_LOST_COMMAND = re.compile("\frac|\boxed|\begin|\binom|\times|\text\\{|\theta|\right[^a-z]")  # not raw, as in the file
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
        rows = readable(rows, self._source, self._leave_out)
        head = list(islice(rows, _ROWS_FOR_LAYOUT))
        self._layout: Layout = find_layout([row.values for row in head], self._named, self._source)
        for row in chain(head, rows):
            try:
                yield self._problem(row)
            except InputError as error:
                where = f"{row.place.capitalize()} of {self._source}"
                raise InputError(f"{where} {error}. Its columns are {listed(row.values)}.") from error
        if self._found[_UNANSWERED] == self._size:
            raise InputError(
                f"No row of {self._source} has an answer in `{self._layout.answer or self._layout.problem}`. Its "
                f"columns are {listed(self._kept)}. Name the one with the answers in `answer_column`."
            )
        if self._named.trace and not any(what.startswith("traces") for what in self._found):
            raise InputError(f"No row of {self._source} has a worked solution in `{self._named.trace}`.")

    def summary(self) -> str:
        layout = self._layout
        found = [f"prompts from `{layout.problem}`", f"answers from `{layout.answer or layout.problem}`"]
        found += self._counts(self._found)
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
        answers, is_listed, worked = self._answers(values, replies)
        trace = self._trace(values, worked, replies, answers, row.place)
        if trace and len(trace) >= _SHORTEST_LEAK and any(trace.strip() in message["content"] for message in prompt):
            raise InputError("has its worked solution within its prompt. Name the bare question in `prompt_column`")

        if row.oddity:
            self._note(row.oddity, row.place)
        if any(map(_LOST_COMMAND.search, (prompt[-1]["content"], *answers))):
            self._note(r"with damaged LaTeX, since JSON needs \\frac for \frac", row.place)
        problem: dict[str, Any] = {"prompt": with_system_prompt(prompt, self._system_prompt), "answer": None}
        for column, value in row.values.items():
            if column not in self._kept:
                self._kept[column] = layout.kept_name(column)
            if name := self._kept[column]:
                problem[name] = value
        if options := self._options(values, answers):
            problem["options"] = list(options.values())
            prompt[-1]["content"] = with_options(prompt[-1]["content"], problem["options"])
            is_index = "".join(answers).isdecimal() and (layout.answer == "answer_index" or values.keys() == _MMLU)
            answers = [answer_letter(each, options, is_index) for each in answers]
            self._found["multiple choice, by an index from 0" if is_index else "multiple choice"] += 1
        if is_listed or values.get("answer_aliases") is not None:
            answers += solutions.read_answers({}, "answer_aliases", values.get("answer_aliases"))[0] if answers else []
            problem["answer_aliases"] = list(dict.fromkeys(answers))[1:]
            if problem["answer_aliases"]:
                self._found["with several acceptable answers"] += 1
        if answers:
            problem["answer"] = answers[0]
        else:
            self._note(_UNANSWERED, row.place)
        if trace:
            problem["trace"] = trace
        self._size += 1
        return problem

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
        column = self._layout.problem
        prompt, replies = split_prompt(cell(values, column), column in CHATS)
        if not any(message["content"].strip() for message in prompt if message["role"] != "system"):
            raise InputError(f"has no problem in `{column}`: it is empty. Fill it in or remove the row")
        if any(_SURROGATE.search(message["content"]) for message in prompt):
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

    def _answers(self, values: dict[str, Any], replies: list[Message]) -> tuple[list[str], bool, str | None]:
        """Also whether they are listed, and the worked solution that they came out of."""
        column = self._layout.answer
        if column is None:
            answer = solutions.answer_of_chat(replies) if replies else None
            return [answer] if answer else [], False, None
        answers, is_listed = solutions.read_answers(values, column, cell(values, column))
        if not answers:
            return answers, is_listed, None
        if worked := solutions.split_worked_answer(answers[0]):
            return [worked[0]], False, worked[1]
        if (column in SOLUTIONS or column in self._layout.traces) and not solutions.is_bare_answer(answers[0]):
            if answer := solutions.answer_within(answers[0], values):
                return [answer], False, answers[0]
            if self._named.answer is None:
                return [], False, answers[0]
        return answers, is_listed, None

    def _trace(
        self, values: dict[str, Any], worked: str | None, replies: list[Message], answers: list[str], place: str
    ) -> str | None:
        layout = self._layout
        column = next((name for name in layout.traces if name != layout.answer and cell(values, name)), None)
        if column:
            trace = solutions.read_trace(values, column, cell(values, column))
            if trace is None and column in ("generations", "final_trace"):
                self._leave_out("traces that are not verified and complete", place)
            elif trace and column in ("solution", "target") and not layout.is_trace_named:
                trace = None if trace.strip("$ ") in (answer.strip("$ ") for answer in answers) else trace
        elif layout.is_trace_named and layout.answer not in layout.traces:
            trace = None
        else:
            column, trace = layout.answer, worked
        # A reply that never reaches the answer is a prefill or a failure, and one of several is an agent's step.
        is_solution = len(replies) == 1 and bool(answers) and answers[0] in replies[0].text
        if is_solution and not trace and not layout.is_trace_named:
            column, trace = layout.problem, replies[0].reasoning + replies[0].text
        elif replies:
            self._leave_out("the assistant's replies after a question", place)
        if trace:
            self._found[f"traces from `{column}`"] += 1
        return trace

    def _options(self, values: dict[str, Any], answers: list[str]) -> dict[str, str]:
        answer = "".join(answers).strip().lower()
        for name in OPTIONS:
            if options := read_options(values.get(name)):
                return options
            if isinstance(values.get(name), str) and len(answer) == 1 and answer.isalpha():
                raise InputError(f"has its options as one text in `{name}`. Give a JSON list, or columns A, B, C")
        letters = self._layout.letters
        if self._layout.are_letters_options or (answers and is_lettered(answers[0], letters)):
            return read_options({letter: values.get(name) for letter, name in letters.items()})
        return {}
