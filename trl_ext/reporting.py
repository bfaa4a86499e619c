"""Where the parts of a run send their metrics, timings and warnings."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import SupportsFloat

import torch

logger = logging.getLogger("trl_ext")

type Metrics = dict[str, list[float]]


@dataclass
class Reporter:
    metrics: Callable[[], Metrics] = lambda: defaultdict(list)
    """Those now in use: the trainer keeps training's and evaluation's apart."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    is_main_process: bool = True
    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Sums over the current optimizer step."""
    _warned: set[str] = field(default_factory=set)

    def log(self, name: str, value: SupportsFloat) -> None:
        """Adds a value to a metric, which is averaged between logging steps."""
        self.metrics()[name].append(float(value))

    def warn(self, message: str, key: str | None = None) -> None:
        """Once for each key, which is by default the message."""
        if (key or message) not in self._warned and self.is_main_process:
            logger.warning(message)
        self._warned.add(key or message)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = self.now()
        yield
        self.totals[f"time/{phase}"] += self.now() - start

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()
