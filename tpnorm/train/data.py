"""Training text, as bytes."""

import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

VOCAB_SIZE = 256


def source_files(path: Path | None) -> list[Path]:
    """A file, the visible files under a folder, or by default the standard library's sources."""
    if path is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    if not path.exists():
        raise ValueError(f"--data {path} does not exist")
    if not path.is_dir():
        return [path]
    files = [file for file in sorted(path.rglob("*")) if file.is_file()]
    return [f for f in files if not any(part.startswith(".") for part in f.relative_to(path).parts)]


class Corpus:
    """Windows of `seq_len` tokens. A batch depends only on the seed and the step."""

    def __init__(self, path: Path | None, seq_len: int, seed: int) -> None:
        text = b"".join(file.read_bytes() for file in source_files(path))
        if len(text) < seq_len:
            name = "the standard library" if path is None else f"--data {path}"
            raise ValueError(f"{name} has {len(text)} bytes, fewer than --seq-len {seq_len}")
        self.tokens = np.frombuffer(text, dtype=np.uint8)
        self.seq_len, self.seed = seq_len, seed

    def batch(self, step: int, size: int) -> Tensor:
        generator = np.random.default_rng([self.seed, step])
        starts = generator.integers(len(self.tokens) - self.seq_len + 1, size=(size, 1))
        return torch.from_numpy(self.tokens[starts + np.arange(self.seq_len)]).long()
