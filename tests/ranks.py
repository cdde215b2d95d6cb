"""Processes that stay up from test to test, since starting them costs more than most tests.

They use gloo without a GPU, and NCCL with one. Ranks that share a GPU prove correctness only.
"""

import collections
import faulthandler
import functools
import importlib
import multiprocessing
import os
import socket
import time
import traceback
import warnings
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch

TIMEOUT = 240
MOST_SHARERS = 4  # Ranks on one GPU take turns. Larger worlds would crawl, and stay on the CPU.

# conftest comes first: Triton reads its interpreter setting once, at import. PEFT brings
# transformers and the hub's client, which then ignore a test's HF_ variables. It also starts CUDA.
multiprocessing.set_forkserver_preload(
    ["tests.conftest", "tests.train.jobs", "torch._inductor.compile_fx"]
    + ["peft"] * (not torch.cuda.is_available())
)


def new_process(target, *arguments, **options):
    """It is forked, where that works, from a server that has done the seconds of imports."""
    hides_the_gpu = torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    method = "forkserver" if not hides_the_gpu and _forks_work() else "spawn"
    return multiprocessing.get_context(method).Process(target=target, args=arguments, **options)


@functools.cache
def _forks_work():
    """CUDA's driver does not survive a fork, and one of the server's imports may start it."""
    if not torch.cuda.is_available():
        return True
    trial = multiprocessing.get_context("forkserver").Process(target=_use_the_gpu)
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # asks without the driver
        trial.start()
    trial.join(60)
    trial.kill()
    if trial.exitcode != 0:
        warnings.warn("a forked process cannot use the GPU, so ranks start slowly", stacklevel=1)
    return trial.exitcode == 0


def _use_the_gpu():
    torch.ones(1, device="cuda").item()


_reservations = collections.deque()


def free_port():
    """It stays bound, or the system could give it to another test while the ranks start. A server
    can still listen on it, since torch's also set SO_REUSEADDR."""
    if len(_reservations) == 16:
        _reservations.popleft().close()
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]


def _serve(rank, size, port, pipe, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank))
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.set_num_threads(1)
    faulthandler.enable()  # so that a crash shows where it was
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="tpnorm")
    from tpnorm.parallel.guard import watches
    from tpnorm.train.world import joined

    interpreter = os.environ.get("TRITON_INTERPRET")
    if interpreter:
        importlib.import_module("triton.language")  # it reads the setting once, here

    with joined(TIMEOUT, torch.cuda.is_available()):
        while task := pipe.recv():
            module, name, arguments, interpret = task
            os.environ["TRITON_INTERPRET"] = "1" if interpreter and interpret else "0"
            faulthandler.dump_traceback_later(TIMEOUT - 10)
            try:
                torch.manual_seed(0)
                watches.clear()  # a test may have failed, or raised, on some ranks only
                getattr(importlib.import_module(module), name)(**arguments)
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                pipe.send(None)
            except BaseException:
                pipe.send(f"rank {rank}: {traceback.format_exc()}")
            faulthandler.cancel_dump_traceback_later()


class Pools:
    """At most one world at a time. A world in which a rank hangs or dies is replaced."""

    def __init__(self):
        self.processes, self.pipes = [], []

    def _start(self, size):
        self.close()
        port = free_port()
        on_cpu = size > MOST_SHARERS * torch.cuda.device_count()
        # From the start: a spawned rank looks for a GPU as soon as it imports this module.
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            with mock.patch.dict(os.environ, hidden):
                arguments = (rank, size, port, theirs, {**os.environ})
                process = new_process(_serve, *arguments, daemon=True)
                process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def run(self, size, function, arguments, interpret):
        if len(self.processes) != size:
            self._start(size)
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments, interpret))
        waiting, failures, deadline = list(self.pipes), [], time.monotonic() + TIMEOUT
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                try:
                    failure = pipe.recv()
                    waiting.remove(pipe)
                except (EOFError, ConnectionError):
                    self.close()
                    pytest.fail("\n".join([*failures, "a rank died"]), pytrace=False)
                if failure:
                    failures.append(failure)
                    deadline = min(deadline, time.monotonic() + 5)
        if waiting:
            self.close()
            failures.append(f"{len(waiting)} of {size} ranks did not finish")
        if failures:
            pytest.fail(
                failures[0] + "".join(f.splitlines()[-1] + "\n" for f in failures[1:]), False
            )

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
