"""The trainer, as users launch it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tpnorm.train.cli import parse_arguments
from tpnorm.train.data import Corpus

ROOT = Path(__file__).parents[2]
SMALL = ["--steps", "20", "--batch-size", "2", "--seq-len", "30"]


def torchrun(ranks, *arguments):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
    env.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += map(str, arguments)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=400)


def metrics(ranks, out, *arguments):
    done = torchrun(ranks, *arguments, "--out", out)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return lines, done


def column(lines, name):
    return [line[name] for line in lines]


def test_the_same_losses_at_tp_1_2_and_4(tmp_path):
    script = [ROOT / "examples/train_llama.py", *SMALL, "--dropout", "0.1", "--dtype", "float32"]
    want, done = metrics(1, tmp_path / "1", *script)
    assert ("kernels: Triton" if torch.cuda.is_available() else "kernels: PyTorch") in done.stdout
    assert "20/20" in done.stderr
    assert column(want, "step") == list(range(1, 21))
    assert want[-1]["loss"] < want[0]["loss"] - 1 and want[-1]["tokens_per_second"] > 0
    for ranks in (2, 4):
        got = metrics(ranks, tmp_path / str(ranks), *script)[0]
        assert column(got, "loss") == pytest.approx(column(want, "loss"), abs=1e-4)
        assert column(got, "grad_norm") == pytest.approx(column(want, "grad_norm"), rel=1e-3)


def test_ranks_beyond_tp_are_data_parallel(tmp_path):
    module = ["-m", "tpnorm.train", *SMALL, "--steps", "5", "--dtype", "float32"]
    want, got = metrics(1, tmp_path, *module)[0], metrics(4, tmp_path, *module, "--tp", "2")[0]
    assert column(got, "loss") == pytest.approx(column(want, "loss"), abs=1e-4)
    assert len((tmp_path / "metrics.previous.jsonl").read_text().splitlines()) == 5


def test_an_error_on_one_rank_stops_all(tmp_path):
    (tmp_path / "file").touch()
    done = torchrun(2, "-m", "tpnorm.train", "--out", tmp_path / "file")
    assert done.returncode != 0
    assert f"error: [Errno 17] File exists: '{tmp_path / 'file'}'" in done.stderr


@pytest.mark.parametrize("flag", ["--tp=3", "--steps=0", "--dropout=2", "--lr=nan", "--seq-len=x"])
def test_bad_flags_are_named(flag, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([flag])
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_data_from_a_folder(tmp_path):
    for name, text in {"b.txt": "def", "a b.txt": "abc", ".hidden": "no"}.items():
        (tmp_path / name).write_text(text)
    assert bytes(Corpus(tmp_path, 6, 0).batch(1, 1)[0].tolist()) == b"abcdef"
    with pytest.raises(ValueError, match="has 6 bytes, fewer than --seq-len 7"):
        Corpus(tmp_path, 7, 0)
    with pytest.raises(ValueError, match="does not exist"):
        Corpus(tmp_path / "missing", 2, 0)
