"""Clocks, CUDA graphs and the order in which rivals are timed."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

DEVICE = "cuda"
DTYPE = torch.bfloat16

Step = Callable[[], object]
_Sample = TypeVar("_Sample")


def use_side_stream() -> None:
    """Leave the default stream, which cannot be captured.

    Autograd ties each leaf to the stream of its first use, so warm-up and capture share one.
    """
    torch.cuda.set_stream(torch.cuda.Stream())


def capture(step: Step) -> Step:
    """Record ``step``, which must have run before, and return the call that replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def _interleave(
    steps: Mapping[str, Step], sample: Callable[[Step], _Sample], rounds: int
) -> dict[str, list[_Sample]]:
    """Sample every step once a round, so that drifting clocks hit all alike.

    The order rotates, and one extra round at the start is thrown away.
    """
    names = list(steps)
    samples: dict[str, list[_Sample]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for place in range(len(names)):
            name = names[(turn + place) % len(names)]
            samples[name].append(sample(steps[name]))
    return {name: taken[1:] for name, taken in samples.items()}


def gpu_seconds(
    replays: Mapping[str, Step], *, rounds: int, before: Step = lambda: None
) -> dict[str, float]:
    """Median GPU time of each replay. ``before`` runs ahead of every one, off the clock."""

    def sample(replay: Step) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before()
        start.record()
        replay()
        end.record()
        return start, end

    events = _interleave(replays, sample, rounds)
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3
        for name, pairs in events.items()
    }


def wall_seconds(steps: Mapping[str, Step], *, rounds: int, calls: int) -> dict[str, float]:
    """Median wall time of one call, from runs of ``calls`` that end when the GPU has finished."""

    def sample(step: Step) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    return {
        name: statistics.median(taken) for name, taken in _interleave(steps, sample, rounds).items()
    }
