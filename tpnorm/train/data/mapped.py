"""Token files as one stream of samples, memory-mapped where they lie.

A start reads a bounded part of the stream, for its fingerprint. So ids are checked against the
vocabulary whenever they are read, and a bad one may be found only when its sample comes up.
"""

import copy
import functools
import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tpnorm.train.data.cache import Tokens
from tpnorm.train.data.corpus import Windows
from tpnorm.train.data.dropped import Dropped
from tpnorm.train.data.token_files import TokenFile

# Checkpoints hold the fingerprint, so these three numbers must not change.
HASHED_WHOLE = 2**24  # tokens. Of a longer stream, only these blocks and each file's ends count
_BLOCKS = 256
_BLOCK_TOKENS = 1024
_OPEN_FILES = (
    64  # of all sources. Each map holds a file descriptor, of which a process may have few
)


class _Reader:
    """Reads ranges of the files."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self.files, self.vocab_size = files, vocab_size
        self.starts = [0, *accumulate(file.length for file in files)]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the checked ids from `start` to `stop` of the files, as if they were joined."""
        ids = np.empty(stop - start, np.int64)
        index, done = bisect_right(self.starts, start) - 1, 0
        while done < len(ids):
            file, first = self.files[index], start + done - self.starts[index]
            part = self._read_file(file, first, min(len(ids) - done, file.length - first))
            ids[done : done + len(part)] = part
            index, done = index + 1, done + len(part)
        return ids

    def _read_file(self, file: TokenFile, first: int, count: int) -> np.ndarray:
        pages = _map(file, self)
        # Touching a mapped page beyond the file's end would kill the process without a word.
        if not pages.size() == len(pages) == file.file_bytes:
            raise ValueError(
                f"{file.path} was truncated or replaced during the run: it had "
                f"{file.file_bytes:,} bytes, and has {pages.size():,}"
            )
        array = np.ndarray(file.shape, file.dtype, pages, file.offset, order=file.order)
        if file.order == "C":
            begin = file.offset + first * file.dtype.itemsize
            slack = begin % mmap.PAGESIZE  # one request to the disk, and not one for each page
            pages.madvise(mmap.MADV_WILLNEED, begin - slack, slack + count * file.dtype.itemsize)
            ids = array.reshape(-1)[first : first + count]
        else:
            ids = array.flat[first : first + count]
        if ids.min() < 0 or int(ids.max()) >= self.vocab_size:
            wide = ids.astype(np.int64)
            place = int(np.argmax((wide < 0) | (wide >= self.vocab_size)))
            cause = "--data-dtype, and " * file.is_raw
            raise ValueError(
                f"{file.path} has the id {ids[place]} at token {first + place:,}, which is outside "
                f"the model's vocab_size={self.vocab_size}. Check {cause}that --model is for the "
                "tokenizer that made the file"
            )
        return ids


@functools.lru_cache(_OPEN_FILES)
def _map(file: TokenFile, _reader: _Reader) -> mmap.mmap:
    """Return the file's pages. A later reader maps them anew, since the file may be another."""
    try:
        with file.path.open("rb") as stream:
            pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise OSError(f"cannot map {file.path} into memory: {error}") from error
    pages.madvise(mmap.MADV_RANDOM)  # windows are shuffled, so reading ahead is wasted
    return pages


class TokenStream:
    """The files' ids, one file after the other. Slices read nothing until they become arrays."""

    def __init__(self, files: Sequence[TokenFile], vocab_size: int) -> None:
        self._reader = _Reader(files, vocab_size)
        self._range = range(self._reader.starts[-1])

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, part: slice) -> "TokenStream":
        sliced = copy.copy(self)
        sliced._range = self._range[part]
        return sliced

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._reader.read(self._range.start, self._range.start + len(self))


def _hashed_parts(files: Sequence[TokenFile]) -> Iterator[slice]:
    """Yield the parts of the stream that make up its fingerprint."""
    starts = [0, *accumulate(file.length for file in files)]
    if (length := starts[-1]) <= HASHED_WHOLE:
        yield from (slice(start, start + 2**20) for start in range(0, length, 2**20))
        return
    for start, stop in pairwise(starts):
        yield slice(start, min(stop, start + _BLOCK_TOKENS))
        yield slice(max(start, stop - _BLOCK_TOKENS), stop)
    for start in (length * block // _BLOCKS for block in range(_BLOCKS)):
        yield slice(start, start + _BLOCK_TOKENS)


def _check_width(file: TokenFile, vocab_size: int) -> None:
    """Refuse a --data-dtype that cuts each id in two, since both halves pass for ids."""
    if file.is_raw and file.dtype.itemsize < 8 and file.length >= _BLOCK_TOKENS // 16:
        count = min(file.length, _BLOCK_TOKENS) // 2
        doubled = np.fromfile(file.path, f"<u{2 * file.dtype.itemsize}", count)
        if 0 < int(doubled.max()) < vocab_size:
            raise ValueError(
                f"{file.path} has ids of {8 * doubled.itemsize} bits or more, but --data-dtype is "
                f"{file.dtype.name}"
            )


class MappedCorpus(Windows):
    """Windows of token files, which are the samples that a text with those tokens would give.

    `highest_id` is the highest that the start has seen.
    """

    def __init__(
        self,
        files: Sequence[TokenFile],
        vocab_size: int,
        *,
        seq_len: int,
        seed: int,
        eval_fraction: float,
    ) -> None:
        for file in files:
            _check_width(file, vocab_size)
        stream, digest = TokenStream(files, vocab_size), hashlib.sha256()
        self.files, self.length, self.highest_id = files, len(stream), 0
        if len(stream) > HASHED_WHOLE:
            self.partly_hashed = [file.path for file in files]
            digest.update(str([file.length for file in files]).encode())
        for part in _hashed_parts(files):
            ids = np.asarray(stream[part])
            digest.update(ids.astype("<u4").data)
            self.highest_id = max(self.highest_id, int(ids.max()))
        tokens = Tokens(stream, digest.hexdigest(), Dropped())
        super().__init__(tokens, seq_len=seq_len, seed=seed, eval_fraction=eval_fraction)

    def describe(self) -> str:
        count = len(self.files)
        said = f"{self.length:,} tokens in {count:,} file{'s' * (count > 1)}, read in place"
        widths = {file.shape[1] for file in self.files if len(file.shape) == 2}
        if other := widths - {1, self.seq_len}:
            said += f". Rows of {min(other)} tokens are joined, and cut again by --seq-len"
        return said
