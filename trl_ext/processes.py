"""What the processes of a distributed run tell each other."""

from collections.abc import Callable
from dataclasses import dataclass

from accelerate.utils import gather_object

from trl_ext.errors import InputError


@dataclass(frozen=True)
class Processes:
    index: int
    count: int

    def gather[T](self, values: list[T]) -> list[T]:
        """Every process's values, in the order of the processes."""
        return gather_object(values) if self.count > 1 else values

    def gather_results[T](self, call: Callable[[], list[T]]) -> list[T]:
        """If `call` raises on one process, all of them raise. The others would otherwise wait for many minutes."""
        try:
            values = call()
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else RuntimeError  # the error itself may not pickle
            self.gather([([], kind(f"Process {self.index} failed: {error}"))])
            raise
        outcomes: list[tuple[list[T], Exception | None]] = self.gather([(values, None)])
        for _, failure in outcomes:
            if failure:
                raise failure
        return [value for values, _ in outcomes for value in values]


ALONE = Processes(0, 1)
"""For work that one process does by itself, even if the program has others."""
