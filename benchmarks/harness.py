"""Times our code beside its peer, in turns, and prints the ratios with their conditions."""

import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    peer: float
    target: float | None = None
    """The least that peer / ours should be."""
    unit: str = "ms"


def real_data() -> Path:
    if "A2D2_TEST_DATA" not in os.environ:
        sys.exit("Set A2D2_TEST_DATA to the folder of real files (see docs/architecture.md).")
    return Path(os.environ["A2D2_TEST_DATA"]).absolute()


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def compare(
    name: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    *,
    target: float | None = None,
    rounds: int = 7,
    items: int = 1,
    warm_up: bool = True,
) -> Row:
    """Median milliseconds an item, after one call to warm up. Taking turns shares any noise."""
    times = [(milliseconds(ours), milliseconds(peer)) for _ in range(rounds + warm_up)][warm_up:]
    our_time, peer_time = (statistics.median(side) / items for side in zip(*times, strict=True))
    return Row(name, our_time, peer_time, target)


def in_new_process(work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def peak_megabytes() -> float:
    """This process's peak resident memory. `getrusage` would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def report(conditions: str, rows: Iterable[Row]) -> None:
    """Print a Markdown table, row by row as it is measured."""
    machine = f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(
        f"{conditions} ({machine})\n\n| case | ours | peer | ratio | target |\n" + "|---" * 5 + "|"
    )
    for row in rows:
        ratio = row.peer / row.ours
        target = f"{row.target:.3g}{' MISSED' * (ratio < row.target)}" if row.target else ""
        figures = f"{row.ours:,.1f} {row.unit} | {row.peer:,.1f} {row.unit} | {ratio:.2f}"
        print(f"| {row.name} | {figures} | {target} |", flush=True)
