"""One thing to time."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# It says whether its result was right.
Step = Callable[[], bool]


class Case(NamedTuple):
    prepare: Callable[[], Step]
    # In one step.
    operations: int = 1
    # Untimed seconds before each step.
    pause: float = 0.0

    def microseconds(self, seconds: float) -> float:
        """The median for one operation, over at least that long."""
        step = self.prepare()
        step()
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while time.perf_counter() < end or len(samples) < 3:
            if self.pause:
                time.sleep(self.pause)
            start = time.perf_counter()
            is_right = step()
            samples.append(time.perf_counter() - start)
            if not is_right:
                raise RuntimeError("a result is wrong")
        return statistics.median(samples) / self.operations * 1e6
