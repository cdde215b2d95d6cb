"""What a benchmark is made of: cases, in each of which several stacks do the same work."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

Record = dict[str, Any]
Step = Callable[[], object]


def do_nothing() -> None:
    pass


class Unavailable(Exception):
    """A stack cannot run on this machine. That is reported, and is no failure."""


@dataclass(frozen=True)
class Work:
    """A stack that has been built for one case.

    Attributes:
        step: the call that is timed, usually forward + backward.
        repeats: how many times one step does the case's work. Times are divided by it.
        before: runs ahead of the steps, off the clock.
        leaves: the tensors whose gradients a step must leave finite and not all zero.
        forward: a forward pass alone, for counting what autograd saves.
        weights: the tensors that do not count as saved.
        counts_collectives: whether to count the step's collectives, which needs eager code.
        close: frees whatever dropping this object does not.
    """

    step: Step
    repeats: int = 1
    before: Step = do_nothing
    leaves: Sequence[Tensor] = ()
    forward: Step | None = None
    weights: Sequence[Tensor] = ()
    counts_collectives: bool = False
    close: Step = do_nothing


@dataclass(frozen=True)
class Case:
    """Stacks that are timed in turns. The others are compared with the first.

    Attributes:
        stacks: for each name, the function that builds the stack.
        rounds: how many turns each stack gets. With 0, only memory is counted.
        steps: how many steps run back to back in a turn.
        warm_ups: how many steps run before any is measured.
        tokens: the tokens of a step, and `layers` its layers. Saved bytes are divided by both.
        same_gradient: whether all stacks must give their first leaf the same gradient.
        is_kernel: the work is one op, so it needs no profile and has no peak worth reporting.
        is_long: a step takes seconds, so it gets no profile. The peak is that above the weights,
            and nothing counts the saved bytes, since checkpoints hide them.
        least_bytes: the fewest bytes that the work must move, if bandwidth is its limit.
        best: if set, the table has only the first stack and this many of the fastest.
    """

    title: str
    stacks: Mapping[str, Callable[[], Work]]
    rounds: int
    steps: int = 1
    warm_ups: int = 3
    tokens: int = 0
    layers: int = 1
    same_gradient: bool = False
    is_kernel: bool = False
    is_long: bool = False
    least_bytes: int = 0
    best: int = 0


@dataclass(frozen=True)
class Curves:
    """Training runs that are compared by their losses, and not timed in turns.

    Attributes:
        stacks: for each name, the function that trains. It returns a record with `losses`.
        largest_gap: a run fails if any of its losses is relatively further from the first run's.
    """

    title: str
    stacks: Mapping[str, Callable[[], Record]]
    largest_gap: float = float("inf")


def suite(name: str) -> ModuleType:
    """The module of the benchmark `name`."""
    return importlib.import_module(f"benchmarks.suites.{name}")


@functools.cache
def cases_of(name: str, tiny: bool) -> Mapping[str, Case | Curves]:
    """The cases of the benchmark `name`, at their real sizes or at tiny ones."""
    cases: Mapping[str, Case | Curves] = suite(name).cases(tiny)
    return cases
