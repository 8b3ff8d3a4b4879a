"""Samples the workers' memory through a run, and says whether it stayed flat."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from chaos.ledger import Worker

_ALLOWED_GROWTH_MB = 4
_LEAST_STARTS = 1000

# glibc keeps freed memory for each thread, in a cache and an arena. Those fill so slowly that they look like a leak,
# so the workers run without them.
ENVIRON = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"}


class Sample(NamedTuple):
    starts: int  # of handlers, by this worker so far
    megabytes: float


class Trend(NamedTuple):
    """A worker's median memory in each quarter of its handlers' starts."""

    starts: int
    quarters: list[float]

    @property
    def is_growing(self) -> bool:
        """The first quarter is its warm-up."""
        return self.quarters[-1] - self.quarters[1] > _ALLOWED_GROWTH_MB

    def __str__(self) -> str:
        return f"{', '.join(f'{each:.1f}' for each in self.quarters)} MB, by quarter of {self.starts} starts"


def trend(samples: list[Sample]) -> Trend | None:
    """None for a worker that did too little to tell."""
    starts = samples[-1].starts
    quarters: list[list[float]] = [[], [], [], []]
    for sample in samples:
        quarters[sample.starts * 4 // (starts + 1)].append(sample.megabytes)
    return Trend(starts, list(map(median, quarters))) if starts >= _LEAST_STARTS and all(quarters) else None


@contextmanager
def sampling(workers: Callable[[], Iterable[Worker]]) -> Iterator[dict[Worker, list[Sample]]]:
    """Each second. Only anonymous memory counts, since mapped files grow with the store."""
    samples: dict[Worker, list[Sample]] = defaultdict(list)
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(1):
            for worker in workers():
                with suppress(FileNotFoundError, ProcessLookupError):
                    for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines():
                        if line.startswith("RssAnon:"):
                            samples[worker].append(Sample(worker.starts, int(line.split()[1]) / 1024))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()
