"""Measures the stacks of a case beside each other."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.case import Case, Curves, Record
from benchmarks.timing import ON_GPU, bandwidth_ceiling, in_turns

# bf16's rounding moves a gradient by a few percent, and attention across documents moves it by
# about its own size.
_LARGEST_GRADIENT_GAP = 0.25
_PROFILED_ROUNDS = 3


@dataclass(eq=False)
class Row:
    """One line of a case's table: a stack, built from the source tree `tree`."""

    name: str
    job: measure.Job
    tree: Path
    timer: Executor
    """The process that times it."""
    reference: "Row | None" = None
    """The row that its ratios are relative to."""
    result: Record = field(default_factory=dict)

    @property
    def has_run(self) -> bool:
        return "error" not in self.result and "missing" not in self.result

    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of `measure` for this stack, in the process that times it."""
        return self.timer.submit(function, self.job, *args).result()


def time_case(case: Case, rows: Sequence[Row], rounds: int) -> None:
    """Build the rows' stacks, time them in turns, and add the times to their results."""
    try:
        _start(rows)
        rows = [row for row in rows if row.has_run]
        turns = {row: functools.partial(row.ask, measure.time_turn, case.steps) for row in rows}
        for row, times in in_turns(turns, rounds).items():
            row.result["rounds_ms"] = [turn.wall * 1e3 for turn in times]
            row.result["wall_ms"] = statistics.median(row.result["rounds_ms"])
            row.result["host_ms"] = statistics.median(turn.host * 1e3 for turn in times)
            if case.least_bytes:
                least_ms = case.least_bytes / bandwidth_ceiling() * 1e3
                row.result["ceiling_tb_per_second"] = bandwidth_ceiling() / 1e12
                row.result["of_ceiling"] = least_ms / row.result["wall_ms"]
            elif case.tokens and not case.is_kernel:
                row.result["tokens_per_second"] = case.tokens / row.result["wall_ms"] * 1e3
        # The profiler comes last: once it has run in a process, every launch costs more.
        if ON_GPU and not (case.is_kernel or case.is_long):
            profiled = {row: functools.partial(row.ask, measure.profile_turn) for row in rows}
            for row, profiles in in_turns(profiled, min(rounds, _PROFILED_ROUNDS)).items():
                row.result |= sorted(profiles, key=lambda one: one["gpu_ms"])[len(profiles) // 2]
    finally:
        for timer in {row.timer for row in rows}:
            timer.submit(measure.stop).result()


def _start(rows: Sequence[Row]) -> None:
    """Build the stacks. One whose gradient is not the first's does other work, and fails."""
    starting = {row: row.timer.submit(measure.start, row.job) for row in rows if row.has_run}
    expected = None
    for row, future in starting.items():
        row.result |= future.result()
        gradient = row.result.pop("gradient", None)
        if gradient is None:
            continue
        expected = gradient if expected is None else expected
        gap = float(np.linalg.norm(gradient - expected) / np.linalg.norm(expected))
        row.result["gradient_gap"] = gap
        if not gap <= _LARGEST_GRADIENT_GAP:
            row.result["error"] = f"its gradient is {gap:.2f} away from the first stack's"


def paired_ratio(tops: Sequence[float], bottoms: Sequence[float]) -> tuple[float, float]:
    """The median ratio of two stacks' times in the same round, and twice its standard error."""
    ratios = [top / bottom for top, bottom in zip(tops, bottoms, strict=True)]
    middle = statistics.median(ratios)
    # A few disturbed rounds do not move the median deviation. 1.86 is a normal distribution's.
    deviation = statistics.median(abs(ratio - middle) for ratio in ratios)
    return middle, 2 * 1.86 * deviation / math.sqrt(len(ratios))


def add_ratios(case: Case | Curves, row: Row) -> None:
    """Add to a row's result how it compares with its reference, as far as both were measured."""
    own, other = row.result, row.reference.result if row.reference else {}
    if "losses" in own:
        own["last_fifth"] = _last_fifth(own["losses"])
    for figure in ("gpu_ms", "peak_gib"):
        if figure in own and other.get(figure):
            own[f"{figure}_ratio"] = own[figure] / other[figure]
    if "rounds_ms" in own and "rounds_ms" in other:
        own["wall_ratio"], own["wall_noise"] = paired_ratio(own["rounds_ms"], other["rounds_ms"])
    if isinstance(case, Curves) and "losses" in own and "losses" in other:
        own["last_fifth_rise"] = own["last_fifth"] / _last_fifth(other["losses"]) - 1
        gaps = np.abs(np.divide(own["losses"], other["losses"]) - 1)
        own["largest_gap"] = float(gaps.max())
        if not own["largest_gap"] <= case.largest_gap:
            own["error"] = f"its loss is {own['largest_gap']:.2%} away from the first run's"


def _last_fifth(losses: Sequence[float]) -> float:
    return statistics.fmean(losses[-math.ceil(len(losses) / 5) :])
