"""Runs the trainer's `main` on real processes, without the cost of a torchrun."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

from tests.ranks import TIMEOUT, free_port, new_process
from tpnorm.train import main

ROOT = Path(__file__).parents[2]
FIXTURE = Path(__file__).parent / "fixture"
TEXT = FIXTURE / "text.txt"


def tiny_flags(model):
    inputs = ["--model", model, "--tokenizer", "bytes", "--data", TEXT]
    batches = ["--seq-len", 30, "--batch-size", 4, "--eval-fraction", 0.2]
    optimizer = ["--lr", 0.01, "--warmup-steps", 2, "--decay-steps", 12, "--weight-decay", 0.1]
    return [*inputs, *batches, *optimizer, "--dtype", "float32"]


def _rank(environment, log, argv, prepare):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
    if prepare is not None:
        prepare()
    main(argv)


class Job:
    """`prepare` runs on each rank first. Leaving the block kills what is left."""

    def __init__(self, ranks, *argv, prepare=None):
        self.folder = tempfile.TemporaryDirectory()
        self.logs = [Path(self.folder.name, str(rank)) for rank in range(ranks)]
        shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        self.ranks = []
        for rank, log in enumerate(self.logs):
            log.touch()
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            arguments = (own, log, [str(argument) for argument in argv], prepare)
            self.ranks.append(new_process(_rank, *arguments))
            self.ranks[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.ranks:
            process.kill()
        for process in self.ranks:
            process.join()
        self.folder.cleanup()

    def output(self):
        return "\n".join(log.read_text() for log in self.logs)

    def wait(self, timeout=TIMEOUT, ranks=None):
        """The exit codes of `ranks`, by default of all, with None for a rank that still runs."""
        deadline = time.monotonic() + timeout
        processes = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in processes]

    def wait_until(self, condition):
        wait_until(condition, lambda: all(p.is_alive() for p in self.ranks), self.output)


def wait_until(condition, alive, output):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert (alive() and time.monotonic() < deadline) or condition(), output()
        time.sleep(0.002)


def train(ranks, out, *argv, prepare=None):
    """The metrics of a run that must succeed. One unprepared rank runs in this process.

    A new run without --save-every leaves no checkpoint, so that the next one in `out` is new too.
    """
    is_kept = "--save-every" in argv or checkpoints(out)
    if ranks == 1 and prepare is None:
        main([str(argument) for argument in (*argv, "--out", out)])
    else:
        with Job(ranks, *argv, "--out", out, prepare=prepare) as job:
            assert job.wait() == [0] * ranks, job.output()
    if not is_kept:
        shutil.rmtree(out / "checkpoints")
    return metrics(out)


def refusal(*argv):
    """The message of a run, in this process, that must fail."""
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in argv])
    return str(stopped.value)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def steps_done(out):
    try:
        return (out / "metrics.jsonl").read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").glob("*"))


def column(lines, name):
    return [line[name] for line in lines]


def assert_same_run(got, want, bound=1e-4):
    assert column(got, "step") == list(range(1, len(want) + 1))
    assert column(got, "samples") == column(want, "samples")
    assert column(got, "loss") == pytest.approx(column(want, "loss"), abs=bound)
    assert column(got, "grad_norm") == pytest.approx(column(want, "grad_norm"), rel=10 * bound)
    assert got[-1]["eval_loss"] == pytest.approx(want[-1]["eval_loss"], abs=bound)
