"""The scripts in launch/, with the Python that runs the tests. Every node is this machine."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from tests.ranks import TIMEOUT, free_port
from tests.train.jobs import (
    ROOT,
    assert_same_run,
    checkpoints,
    metrics,
    steps_done,
    train,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("as_a_user")


def search_path(*first):
    return os.pathsep.join([*map(str, first), str(Path(sys.executable).parent), os.environ["PATH"]])


@contextmanager
def started(command, log, **variables):
    env = {**os.environ, "PATH": search_path(), "TPNORM_INSTALL": "0", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
    env.update({name: str(value) for name, value in variables.items()})
    with log.open("a") as file:
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(TIMEOUT)


def worker_of(torchrun):
    children = Path(f"/proc/{torchrun.pid}/task/{torchrun.pid}/children")
    if children.exists():
        return int(children.read_text().split()[-1])
    return int(subprocess.check_output(["pgrep", "-P", str(torchrun.pid)]).split()[-1])


def test_shellcheck():
    program = shutil.which("shellcheck", path=search_path())
    if program is None:
        pytest.skip("needs shellcheck, which launch/test.sh installs")
    subprocess.run([program, "-x", *ROOT.glob("launch/*.sh")], cwd=ROOT, check=True)


def test_two_nodes_restart_after_a_rank_dies(tmp_path, tiny):
    flags, out, log = [*tiny, "--steps", 20, "--dropout", 0.2], tmp_path / "a run", tmp_path / "log"
    command = [ROOT / "launch/multi_node.sh", *flags, "--out", out, "--save-every", 4]
    variables = dict(NNODES=2, NPROC_PER_NODE=1, LOCAL_ADDR="127.0.0.1", MAX_RESTARTS=2)
    variables.update(RDZV_ENDPOINT=f"127.0.0.1:{free_port()}", TORCH_ELASTIC_SHUTDOWN_TIMEOUT=5)
    if torch.cuda.is_available():
        variables.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1)
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(started(command, log, **variables, NCCL_HOSTID=f"node{index}"))
            for index in range(2)
        ]
        wait_until(lambda: steps_done(out) > 4, lambda: nodes[0].poll() is None, log.read_text)
        os.kill(worker_of(nodes[1]), signal.SIGKILL)
        assert [node.wait(TIMEOUT) for node in nodes] == [0, 0], log.read_text()
    assert "resuming after step" in log.read_text() and "tp: 2" in log.read_text()
    assert_same_run(metrics(out), train(1, tmp_path / "unbroken", *flags))


@pytest.mark.parametrize("fate", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_ranks_save_and_exit_with_torchrun(tmp_path, tiny, fate):
    command = [ROOT / "launch/train.sh", *tiny, "--steps", 10**4, "--out", tmp_path]
    if fate == signal.SIGKILL:
        command[:1] = ["python", "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        command[4:4] = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "tpnorm.train"]
    log = tmp_path / "log"
    with started(command, log, NPROC_PER_NODE=1) as torchrun:
        wait_until(lambda: steps_done(tmp_path), lambda: torchrun.poll() is None, log.read_text)
        torchrun.send_signal(fate)
        wait_until(lambda: "stopped after" in log.read_text(), lambda: True, log.read_text)
    assert checkpoints(tmp_path) == [f"step-{steps_done(tmp_path):08d}"]


_SLURM = {
    "scontrol": 'if [ "$1" = show ]; then printf "a\\nb\\n"; else echo "scontrol $*"; fi',
    "scancel": 'echo "scancel $*"; touch "$0.called"',
    "srun": """echo "srun $NNODES $RDZV_ENDPOINT $# $3"
        if [ -n "$WARN" ]; then
          kill -USR1 $PPID
          until [ -e "$(dirname "$0")/scancel.called" ]; do sleep 0.05; done
          sleep 0.2; echo saved
        fi
        exit 3""",
}


@pytest.mark.parametrize("out_of_time", [False, True])
def test_slurm_requeues_after_the_save(tmp_path, out_of_time):
    for name, body in _SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command, log = [shutil.copy(ROOT / "launch/slurm.sh", tmp_path), "--out=a b"], tmp_path / "log"
    variables = dict(SLURM_JOB_ID=7, SLURM_JOB_NODELIST="[a,b]", SLURM_JOB_NUM_NODES=2)
    variables.update(SLURM_SUBMIT_DIR=ROOT, WARN="1" * out_of_time, PATH=search_path(tmp_path))
    with started(command, log, **variables) as script:
        assert script.wait(TIMEOUT) == (0 if out_of_time else 3), log.read_text()
    after = ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"] * out_of_time
    assert log.read_text().splitlines() == ["srun 2 a:29500 3 --out=a b", *after]
