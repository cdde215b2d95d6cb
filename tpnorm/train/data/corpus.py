"""Samples: windows of the token stream, split and shuffled."""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.train.data.cache import Cache, Tokens
from tpnorm.train.data.stream import token_stream
from tpnorm.train.data.tokenizer import Tokenizer


def shuffled(index: int, size: int, key: str) -> int:
    """Return entry `index` of a permutation of `range(size)` that `key` picks, in O(1) memory.

    A Feistel network permutes the numbers of 2 * half bits. Applied until the result is below
    `size`, it permutes those. Changing this changes the samples that a resumed run reads.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(6):
            noise = blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) & mask
        index = left << half | right
        if index < size:
            return index


# int64 `[count, seq_len]` each: input_ids, unshifted labels, and position_ids if rows are packed.
Batch = tuple[Tensor, ...]


class Samples:
    """Rows of `seq_len`: some to train on, in a new order each epoch, and some held out."""

    train_samples: int
    eval_samples: int
    held_out: "Samples | None" = None  # the samples of --eval-data
    is_packed = False  # whether a batch has position_ids
    partly_hashed: Sequence[Path] = ()  # the files of which `fingerprint` covers only a part

    def __init__(self, tokens: Tokens, split: int, seq_len: int, seed: int) -> None:
        """The tokens from index `split` on are held out."""
        self._train, self._eval = tokens.ids[:split], tokens.ids[split:]
        self.fingerprint, self.dropped = tokens.fingerprint, tokens.dropped
        self.seq_len, self.seed = seq_len, seed

    def describe(self) -> str | None:
        """Return what a run should say of the samples, besides their number."""
        return self.dropped.describe()

    def hold_out(self, other: "Samples") -> None:
        self.held_out, self.eval_samples = other, other.train_samples

    def train_batch(self, start: int, count: int) -> Batch:
        """Return samples `start` to `start + count - 1`, numbered on through the epochs."""
        size = self.train_samples
        places = (divmod(sample, size) for sample in range(start, start + count))
        windows = [shuffled(index, size, f"{self.seed} {epoch}") for epoch, index in places]
        return self._batch(self._train, windows)

    def eval_batch(self, start: int, count: int) -> Batch:
        """Return held-out samples, in order. Rows past the end are all padding."""
        tokens = self.held_out._train if self.held_out else self._eval
        tokens = tokens[: self.eval_samples * self.seq_len]
        return (self.held_out or self)._batch(tokens, range(start, start + count))

    def _windows(self, tokens: np.ndarray, windows: Sequence[int], fill: int) -> np.ndarray:
        rows = np.full((len(windows), self.seq_len), fill, np.int64)
        for row, window in zip(rows, windows, strict=True):
            own = np.asarray(tokens[window * self.seq_len : (window + 1) * self.seq_len])
            row[: len(own)] = own
        return rows

    def _batch(self, tokens: np.ndarray, windows: Sequence[int]) -> Batch:
        raise NotImplementedError


class Windows(Samples):
    """A stream of tokens, cut into windows of `seq_len`. Its last `eval_fraction` is held out."""

    def __init__(self, tokens: Tokens, *, seq_len: int, seed: int, eval_fraction: float) -> None:
        if (size := len(tokens.ids)) < 2:
            raise ValueError("--data gives fewer than two tokens: there is nothing to predict")
        super().__init__(tokens, max(2, size - int(size * eval_fraction)), seq_len, seed)
        # A last window of one token has no target, and is left out.
        self.train_samples = (len(self._train) + seq_len - 2) // seq_len
        self.eval_samples = (len(self._eval) + seq_len - 2) // seq_len

    def _batch(self, tokens: np.ndarray, windows: Sequence[int]) -> Batch:
        labels = self._windows(tokens, windows, fill=IGNORE_INDEX)
        return torch.from_numpy(labels.clip(min=0)), torch.from_numpy(labels)


class Corpus(Windows):
    """The windows of documents, tokenised and joined. `fingerprint` is a hash of all tokens."""

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer: Tokenizer,
        *,
        seq_len: int,
        seed: int,
        field: str = "text",
        eval_fraction: float = 0.01,
        cache: Cache | None = None,
    ) -> None:
        build = partial(token_stream, files, tokenizer, field)
        key = [tokenizer.fingerprint, min(tokenizer.vocab_size, tokenizer.embedding_rows), field]
        tokens = (cache or Cache()).tokens(build, files, key, largest=tokenizer.vocab_size - 1)
        super().__init__(tokens, seq_len=seq_len, seed=seed, eval_fraction=eval_fraction)
