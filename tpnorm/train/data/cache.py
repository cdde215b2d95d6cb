"""The tokens of a corpus, in one memory-mapped file: a header, then the ids."""

import hashlib
import json
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike

from tpnorm.train.data.reader import documents
from tpnorm.train.data.splice import UncuttableError
from tpnorm.train.data.tokenizer import Tokenizer
from tpnorm.train.files import publish

VERSION = 2  # raise it whenever the same files would give another cache
BATCH_CHARACTERS, BATCH_DOCUMENTS = 1 << 19, 1024  # short documents are tokenised in parallel
_HEADER = struct.Struct("<32s32sQ")  # hash of the sources' state, hash of the tokens, their number


def cached_tokens(
    files: Sequence[Path], tokenizer: Tokenizer, field: str, folder: Path | None
) -> tuple[np.ndarray, str]:
    """The tokens and their hash. Of processes that ask at once, one builds and the rest wait."""
    if folder is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tpnorm")
    name = _hash([VERSION, tokenizer.fingerprint, field, [str(f.resolve()) for f in files]])
    path = Path(folder, f"{name.hex()[:32]}.tokens")
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise OSError(
            f"cannot keep the token cache in {folder} ({error}): set --data-cache to a folder "
            "that can be written"
        ) from error
    try:
        # The change time catches a copy that restores the modification time.
        state = _hash([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)])
        if not _is_current(path, state, dtype):
            _check(files, field)
            _write(path, state, dtype, _tokenise(files, tokenizer, field))
        with path.open("rb") as stream:
            mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    finally:
        lock.release()
    if hasattr(mmap, "MADV_RANDOM"):
        mapped.madvise(mmap.MADV_RANDOM)  # windows are shuffled, so reading ahead is wasted
    return np.frombuffer(mapped, dtype, offset=_HEADER.size), _HEADER.unpack_from(mapped)[1].hex()


def _hash(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()


def _is_current(path: Path, state: bytes, dtype: np.dtype) -> bool:
    if not path.exists() or path.stat().st_size < _HEADER.size:
        return False
    with path.open("rb") as stream:
        built_from, _, count = _HEADER.unpack(stream.read(_HEADER.size))
    return built_from == state and path.stat().st_size == _HEADER.size + count * dtype.itemsize


def _check(files: Sequence[Path], field: str) -> None:
    """Read everything first: it is far faster than tokenising, so a bad line is found early."""
    if not sum(1 for file in files for _, pieces in documents(file, field) for _ in pieces):
        names = ", ".join(map(str, files[:3])) + (", ..." if len(files) > 3 else "")
        raise ValueError(f"--data is empty: there is no text in {names or 'it'}")


def _tokenise(files: Sequence[Path], tokenizer: Tokenizer, field: str) -> Iterator[ArrayLike]:
    def framed(texts: list[str]) -> Iterator[ArrayLike]:
        for ids in tokenizer.encode_batch(texts):
            yield from (tokenizer.prefix, ids, tokenizer.suffix)

    batch: list[str] = []
    size = 0
    for where, pieces in chain.from_iterable(documents(file, field) for file in files):
        head = list(islice(pieces, 3))
        short = len(head) < 3
        if short:
            batch.append("".join(head))
            size += len(batch[-1])
        if not short or size >= BATCH_CHARACTERS or len(batch) >= BATCH_DOCUMENTS:
            yield from framed(batch)
            batch, size = [], 0
        if not short:
            yield tokenizer.prefix
            try:
                yield from tokenizer.encode_pieces(chain(head, pieces))
            except UncuttableError as error:
                raise ValueError(f"{where}: {error}") from None
            yield tokenizer.suffix
    yield from framed(batch)


def _write(path: Path, state: bytes, dtype: np.dtype, parts: Iterator[ArrayLike]) -> None:
    partial = path.with_suffix(".partial")  # a fixed name: the next build reclaims a killed one's
    digest, count = hashlib.sha256(), 0
    try:
        with partial.open("wb") as stream:
            stream.write(bytes(_HEADER.size))
            for part in parts:
                ids = np.asarray(part, "<u4")
                digest.update(ids.data)
                stream.write(ids.astype(dtype).data)
                count += len(ids)
            stream.seek(0)
            stream.write(_HEADER.pack(state, digest.digest(), count))
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
