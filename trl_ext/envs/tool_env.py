"""Tool use as an environment, in RAPO's tags (arXiv 2603.03078): one long reply, with results written into it."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from inspect import iscoroutinefunction

from trl_ext.envs.protocol import Info, Step
from trl_ext.errors import InputError, ServiceDown, require_choice, require_count, require_number, safe_text
from trl_ext.rewards.extraction import boxed_answers
from trl_ext.rewards.maths.reward import math_match
from trl_ext.rewards.questions import Grader, exact_match, token_f1
from trl_ext.rewards.rows import acceptable
from trl_ext.threads import Worker
from trl_ext.tools.trajectory import result_text

type Tool = Callable[[str], object]

BAD_FORMAT, SEVERAL_TOOLS_BONUS = -1.0, 0.1
_RESERVED = ("think", "answer", "result", "retrieve")
_USES = {"search": "a search query", "python": "Python code that prints its result"}
_LONGEST_ERROR = 300


def _math_or_f1(answer: str, references: Sequence[str]) -> float:
    """For data that mixes sums and questions. A gold with no word in it earns no partial credit."""
    worded = [gold for gold in references if re.search(r"(?<![\\\w{])[^\W\d_]{3}", gold)]
    return math_match(answer, references) or (token_f1(answer, worded) if worded else 0.0)


GRADERS: dict[str, Grader] = {"f1": token_f1, "exact_match": exact_match, "math": math_match, "math_or_f1": _math_or_f1}


class ToolEnv:
    """Answers a dataset row's `prompt`, and is graded against its `answer`, a string or a list of acceptable ones.

    Only the model's own text is parsed, so tags inside a result trigger no call and are never graded.
    """

    def __init__(
        self,
        tools: Mapping[str, Tool],
        max_calls: int = 3,
        max_result_characters: int = 4000,
        tool_timeout: float = 150.0,
        grader: Grader | str = "f1",
        system: str | None = None,
    ) -> None:
        if not (isinstance(tools, Mapping) and tools and all(map(callable, tools.values()))):
            raise InputError(f"`tools` is {tools!r:.80}, but must map tag names to functions, as in `{{'search': f}}`.")
        for name in tools:
            if not str(name).isidentifier() or name in _RESERVED:
                raise InputError(f"A tool cannot be named {name!r}. Use one word, and none of {', '.join(_RESERVED)}.")
            if iscoroutinefunction(tools[name]):
                raise InputError(f"The tool `{name}` is async. Calls already run side by side: give a plain function.")
        require_count("max_calls", max_calls, 0)
        require_count("max_result_characters", max_result_characters)
        require_number("tool_timeout", tool_timeout, 0.001, 1e6)
        if not callable(grader):
            require_choice("grader", grader, GRADERS)
        self.tools, self.max_calls, self.grader = tools, max_calls, grader if callable(grader) else GRADERS[grader]
        self.max_result_characters, self.tool_timeout = max_result_characters, tool_timeout
        self.system = self._instructions() if system is None else system
        self._tag = re.compile(f"</?(?:{'|'.join([*_RESERVED, *tools])})>")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        row = options or {}
        if "prompt" not in row or "answer" not in row:
            raise InputError("Tool use needs a dataset with `prompt` and `answer` columns, as `load_problems` gives.")
        self._references = list(acceptable(row["answer"], row.get("answer_aliases")))
        if not self._references:
            raise InputError("The row has no answer.")
        self._said, self._errors = "", 0
        self._called: list[str] = []
        self._warning: str | None = None
        stops = [f"</{name}>" for name in self.tools]
        return "", {"system": self.system, "stop": stops, "inline": True, "name": "tools"}

    def step(self, reply: str) -> Step:
        self._said += reply
        call = re.search(f"</({'|'.join(self.tools)})>", reply)
        _, opened, argument = reply[: call.start()].rpartition(f"<{call[1]}>") if call else ("", "", "")
        if call and opened and len(self._called) < self.max_calls:
            self._called.append(call[1])
            text = result_text(self._run(call[1], argument.strip("\n")))
            # Running out of tokens must not pay better than a bad format.
            return text, 0.0, False, False, {"unfinished_reward": BAD_FORMAT, **self._info(False, 0.0)}
        answer = None if call else self._final_answer()
        if answer is None:
            return "", BAD_FORMAT, True, False, self._info(True, 0.0)
        score = float(self.grader(answer, self._references))
        bonus = SEVERAL_TOOLS_BONUS * (score > 0 and len(set(self._called)) > 1)
        return "", score + bonus, True, False, self._info(False, score)

    def _run(self, name: str, argument: str) -> str:
        tool, worker = self.tools[name], Worker()
        future = worker.submit(partial(tool, argument))
        worker.end()
        if not wait([future], None if getattr(tool, "limits_its_own_time", False) else self.tool_timeout).done:
            self._errors += 1
            self._warning = f"The tool `{name}` passed `tool_timeout`: {self.tool_timeout:g} seconds."
            return f"Error: no result in {self.tool_timeout:g} seconds."
        if isinstance(error := future.exception(), ServiceDown):
            raise error
        if error is not None:
            self._errors += 1
            cause = safe_text(f"{type(error).__name__}: {error}")  # the model reads it, and saved episodes keep it
            self._warning = f"The tool `{name}` raised {cause:.{_LONGEST_ERROR}}"
            return f"Error: {cause}"[: min(_LONGEST_ERROR, self.max_result_characters)]
        output = str(future.result()).strip("\n")
        return output[: self.max_result_characters] + " [cut]" * (len(output) > self.max_result_characters)

    def _final_answer(self) -> str | None:
        """The last box of the one answer, if the model thought, closed every tag and wrote no result of its own."""
        tags = self._tag.findall(self._said)
        thinking = [tag for tag in tags if tag.endswith("think>")]
        others = [tag for tag in tags if not tag.endswith("think>")]
        expected = [tag for name in [*self._called, "answer"] for tag in (f"<{name}>", f"</{name}>")]
        if not thinking or thinking != ["<think>", "</think>"] * (len(thinking) // 2) or others != expected:
            return None
        if tags[-2:] != ["<answer>", "</answer>"]:  # it stands inside the reasoning, or has some inside it
            return None
        return next(reversed(boxed_answers(self._said.partition("<answer>")[2].partition("</answer>")[0])), None)

    def _info(self, is_malformed: bool, score: float) -> Info:
        metrics = {"tool_calls": len(self._called), "tool_errors": self._errors, "score": score}
        return {"success": score >= 1, "invalid_action": is_malformed, "metrics": metrics, "warning": self._warning}

    def _instructions(self) -> str:
        uses = " or ".join(f"{_USES.get(name, 'its input')} in <{name}></{name}>" for name in self.tools)
        first = next(iter(self.tools))
        return (
            f"Answer the question. Reason inside <think></think>. To use a tool, write {uses}, and its output will "
            f"follow in <result></result>. You have {self.max_calls} calls. Another agent's step may appear in "
            "<retrieve></retrieve>; use it only if it helps. Finish with the answer, boxed. For example: "
            f"<think>...</think><{first}>...</{first}>{result_text('...')}<think>...</think>"
            "<answer>\\boxed{...}</answer>"
        )
