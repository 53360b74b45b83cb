"""Time jaxgd and its peers in turns, and check that they reach the same answer."""

import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

SLOW_SECONDS = 10.0  # a peer that takes longer than this is run once


@dataclasses.dataclass(frozen=True)
class Options:
    repeats: int = 7
    size: float | None = None
    nist: Path | None = None
    only: str | None = None

    def scaled(self, count: int) -> int:
        """A workload's full count, as `--size` changes it."""
        return round(count * (self.size or 1))


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    run: Callable[[Options], dict[str, Any]]
    by_default: bool


WORKLOADS: dict[str, Workload] = {}


def workload(name: str, title: str, by_default: bool = True) -> Callable[[Any], Any]:
    """Register a function of `Options` that returns what `race` or `table` does."""

    def register(run: Callable[[Options], dict[str, Any]]) -> Any:
        WORKLOADS[name] = Workload(title, run, by_default)
        return run

    return register


@dataclasses.dataclass(frozen=True)
class Timed:
    """A call's answer and time. A peer in another process times itself, and returns one."""

    answer: Any
    seconds: float


@dataclasses.dataclass(frozen=True)
class Peer:
    """A contender. `run` is `None` if it is not installed; `target` is the ratio to reach."""

    name: str
    run: Callable[[], Any] | None
    target: float | None = None


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def race(
    options: Options,
    ours: Callable[[], Any],
    peers: list[Peer],
    agree: Callable[[Any, Any], bool],
) -> dict[str, Any]:
    """Median times of interleaved runs. `agree(our_answer, their_answer)` must hold."""
    runs = {"jaxgd": ours} | {peer.name: peer.run for peer in peers if peer.run}
    first = {name: _turn(run) for name, run in runs.items()}
    for name, call in first.items():
        if not agree(first["jaxgd"].answer, call.answer):
            raise AssertionError(f"{name} gave {call.answer}, jaxgd gave {first['jaxgd'].answer}")
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.repeats):
        for name, run in runs.items():
            if name == "jaxgd" or first[name].seconds < SLOW_SECONDS:
                times[name].append(_turn(run).seconds)
    seconds = {name: statistics.median(times[name] or [first[name].seconds]) for name in runs}
    targets = {peer.name: peer.target for peer in peers}
    rows = [
        {
            "contender": name,
            "seconds": seconds[name],
            "first call": first[name].seconds,
            "ratio": seconds[name] / seconds["jaxgd"],
            "target": targets.get(name),
        }
        for name in runs
    ]
    return table(rows, *(f"{p.name} is not installed; left out" for p in peers if not p.run))


def table(rows: list[dict[str, Any]], *notes: str) -> dict[str, Any]:
    return {"rows": rows, "notes": list(notes)}


def timed(run: Callable[..., Any], /, *args: Any, **options: Any) -> Timed:
    start = time.perf_counter()
    answer = run(*args, **options)
    return Timed(answer, time.perf_counter() - start)


def _turn(run: Callable[[], Any]) -> Timed:
    time.sleep(0.3)  # BLAS and OpenMP threads of the previous contender spin for a while
    call = timed(lambda: jax.block_until_ready(run()))
    return call.answer if isinstance(call.answer, Timed) else call


def print_table(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(x for row in rows for x in row if x != "missed"))
    lines = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line, row in zip(lines, [{}, *rows], strict=True):
        missed = row.get("target") is not None and row.get("ratio", float("inf")) < row["target"]
        missed = missed or row.get("missed")
        text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print(f"  {text}{'  MISSED' if missed else ''}".rstrip())


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
