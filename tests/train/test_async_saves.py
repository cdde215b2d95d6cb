"""`--save-every` writes while the training goes on. test_failures.py kills such runs at random."""

import errno
import os
import signal
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.train.jobs import (
    Job,
    assert_same_run,
    checkpoints,
    metrics,
    refusal,
    steps_done,
    train,
    wait_until,
)
from tpnorm import host_memory
from tpnorm.train import loop

pytestmark = pytest.mark.usefixtures("as_a_user")


def _before_writing(step, action, patch=setattr):
    """Call `action` on the last rank, before it writes the tensors of that step's checkpoint."""
    write = dcp.FileSystemWriter.write_data

    def write_data(self, *args):
        if f"step-{step:08d}" in str(self.path) and dist.get_rank() == dist.get_world_size() - 1:
            action()
        return write(self, *args)

    patch(dcp.FileSystemWriter, "write_data", write_data)


def _wait_for_step(out, step):
    wait_until(lambda: steps_done(out) >= step, lambda: True, lambda: "the training has stopped")


def _hang():
    threading.Event().wait()


def _fail():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.slow
def test_a_kill_during_a_write_leaves_the_checkpoint_before(tmp_path, tiny):
    """That one was written only after the next step had changed the weights."""
    flags, out = [*tiny, "--steps", 9, "--save-every", 3, "--keep-checkpoints", 1], tmp_path / "run"
    want = train(1, tmp_path / "unbroken", *flags)
    with Job(2, *flags, "--tp", 1, "--out", out, prepare=partial(_a_slow_disk, out)) as job:
        job.wait_until(lambda: steps_done(out) == 8)
        assert "asynchronous saving: on" in job.output()
        for process in job.ranks:
            os.kill(process.pid, signal.SIGKILL)
    assert checkpoints(out) == ["step-00000003", "step-00000006.partial"]
    before = metrics(out)
    assert_same_run(got := train(1, out, *flags), want)
    assert got[:3] == before[:3] and checkpoints(out) == ["step-00000009"]


def _a_slow_disk(out):
    _before_writing(3, partial(_wait_for_step, out, 5))
    _before_writing(6, _hang)


@pytest.mark.slow
def test_a_failed_write_ends_every_rank(tmp_path, tiny):
    flags = [*tiny, "--steps", 10**6, "--save-every", 2, "--keep-checkpoints", 1, "--out", tmp_path]
    with Job(2, *flags, prepare=partial(_before_writing, 4, _fail)) as job:
        assert job.wait() == [1, 1], job.output()
        message = (
            f"error: cannot save {tmp_path / 'checkpoints/step-00000004'}: OSError: [Errno 28]"
        )
        assert job.output().count(message) == 2, job.output()
    assert checkpoints(tmp_path) == ["step-00000002"]


def test_a_failed_write_is_reported_before_the_next_save(tmp_path, tiny, monkeypatch):
    _before_writing(2, _fail, monkeypatch.setattr)
    monkeypatch.setattr(loop, "_due", lambda step, every: every is not None and step == 2)
    message = refusal(*tiny, "--steps", 10**6, "--save-every", 2, "--out", tmp_path)
    assert "cannot save" in message and checkpoints(tmp_path) == []


def test_a_run_that_fails_otherwise_finishes_its_save(tmp_path, tiny, monkeypatch):
    failed, step = threading.Event(), loop.Trainer.step

    def out_of_memory_in_step_3(self):
        if self.progress.step == 2:
            failed.set()
            raise torch.OutOfMemoryError("out of memory")
        return step(self)

    monkeypatch.setattr(loop.Trainer, "step", out_of_memory_in_step_3)
    _before_writing(2, failed.wait, monkeypatch.setattr)
    assert "ran out of memory" in refusal(*tiny, "--save-every", 2, "--out", tmp_path)
    assert checkpoints(tmp_path) == ["step-00000002"]


@pytest.mark.parametrize("reason", ["--no-async-save", "too little host memory", "gloo cannot"])
def test_where_it_waits_for_the_disk_it_says_so(tmp_path, tiny, monkeypatch, capsys, reason):
    flags, new_group = [*tiny, "--steps", 2, "--save-every", 1], dist.new_group

    def unreachable(*args, **options):
        if options.get("backend") == "gloo":
            raise RuntimeError("Connection refused")
        return new_group(*args, **options)

    if reason == "too little host memory":
        (tmp_path / "meminfo").write_text("MemAvailable: 1 kB\n")
        monkeypatch.setattr(host_memory, "_MEMORY_INFO", tmp_path / "meminfo")
    elif reason == "gloo cannot":
        monkeypatch.setattr(dist, "new_group", unreachable)
    else:
        flags.append(reason)
    monkeypatch.delattr(dcp, "async_save")
    train(1, tmp_path, *flags)
    assert f"asynchronous saving: off ({reason}" in capsys.readouterr().out
    assert checkpoints(tmp_path) == ["step-00000001", "step-00000002"]
