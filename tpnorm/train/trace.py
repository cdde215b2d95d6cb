"""`--profile`: a trace of a few steps from each rank, for Perfetto or chrome://tracing."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

from tpnorm.train.files import publish

FOLDER = "traces"  # in --out


class Trace:
    """Profiles the steps that `--profile` names. Closing it writes what it has of them."""

    def __init__(self, args: Namespace, device: torch.device) -> None:
        self.out, self.steps = args.out, range(0)
        if args.profile is not None:
            self.steps = range(args.profile[0], args.profile[1] + 1)
        self.activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
        self.profiler: profile | None = None
        self.traced: list[int] = []

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Run `step` in the block, under the profiler if it is one of those to trace."""
        if step not in self.steps:
            yield
            return
        if self.profiler is None:
            self.profiler = profile(activities=self.activities)
            self.profiler.start()
        self.traced.append(step)
        with record_function(f"step {step}"):
            yield
        if step == self.steps[-1]:
            self.close()
            dist.barrier()  # or the next step's time limit would cover a slow rank's writing

    def close(self) -> None:
        """Write this rank's trace. If that fails, say so, and let the training go on."""
        if (profiler := self.profiler) is None:
            return
        self.profiler = None
        profiler.stop()
        name = f"steps-{self.traced[0]}-{self.traced[-1]}-rank-{dist.get_rank()}.json"
        file = self.out / FOLDER / name
        try:
            file.parent.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(draft := file.with_suffix(".partial")))
            publish(draft, file)  # torch only logs a failure, and leaves no file
        except (OSError, RuntimeError) as error:
            logging.getLogger(__name__).warning("--profile: cannot write %s: %s", file, error)
