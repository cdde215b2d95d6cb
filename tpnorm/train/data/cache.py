"""The token cache: one memory-mapped file for each corpus, which only its user can read.

It holds a hash of the source files' sizes and times, the ids, a line of JSON with their fingerprint
and what was dropped, and last the CRC-32 of all that.
"""

import hashlib
import json
import logging
import mmap
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tpnorm.hf.files import writing
from tpnorm.hf.lock import DEFAULT_TIMEOUT, locked
from tpnorm.train.data.dropped import Dropped
from tpnorm.train.files import publish

VERSION = 9  # raise it whenever the same files would give another cache
_HASH_BYTES = 32
Build = Callable[[Dropped], Iterable[ArrayLike]]  # gives ids in parts, and notes what they lack


class Tokens(NamedTuple):
    ids: Any  # an array, or a `TokenStream`, whose slices become arrays
    fingerprint: str  # SHA-256 of the ids, as little-endian uint32
    dropped: Dropped


class Cache(NamedTuple):
    """Of the processes that ask it for the same thing at once, one does the work."""

    folder: Path | None = None
    timeout: float = DEFAULT_TIMEOUT

    def tokens(
        self, build: Build, files: Sequence[Path], key: object, largest: int, kind: str = "tokens"
    ) -> Tokens:
        """Return the ids, up to `largest`, that `build` makes of `files` and the JSON in `key`."""
        folder = _made(self.folder)
        name = _hash([VERSION, os.getuid(), key, [*map(os.path.realpath, files)]]).hex()[:32]
        path, lock = folder / f"{name}.{kind}", folder / f"{name}.lock"
        dtype = np.min_scalar_type(largest).newbyteorder("<")
        # The first pass verifies after it has let go of the lock, so that all ranks do so at once.
        for was_damaged in (False, True):
            with locked(lock, work="builds the token cache", timeout=self.timeout) as held:
                # The change time catches a copy that restores the modification time.
                stats = map(os.stat, files)
                state = _hash([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])
                if _state_of(path) != state or (was_damaged and _read(path, dtype) is None):
                    for abandoned in folder.glob(f"{name}*.partial") if held else ():
                        abandoned.unlink()
                    _write(path, state, dtype, build)
            if tokens := _read(path, dtype):
                return tokens
            logging.getLogger(__name__).warning("The token cache %s is damaged.", path)
        raise OSError(f"the token cache {path} cannot be rebuilt: set --data-cache to another disk")

    def value(self, work: Callable[[], Any], files: Sequence[Path], key: object) -> Any:
        """Return the JSON value that `work` makes of `files` and `key`."""
        stored = self.tokens(lambda _: [[*json.dumps(work()).encode()]], files, key, 255, "value")
        return json.loads(stored.ids.tobytes())


def _made(named: Path | None) -> Path:
    """Return the cache's folder, which is private unless the user has made it."""
    folder = Path(named or Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "tpnorm"))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if named is None and folder.stat().st_uid == os.getuid():
            folder.chmod(0o700)  # it may hold files that others could read
    except OSError as error:
        advice = "set --data-cache to a folder that can be written"
        raise OSError(f"cannot keep the token cache in {folder} ({error}): {advice}") from error
    return folder


def _hash(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()


def _state_of(path: Path) -> bytes | None:
    """Return the hash of the files' state when the cache was built, if there is a cache."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HASH_BYTES)
    return None


def _read(path: Path, dtype: np.dtype) -> Tokens | None:
    """Map the cache, or return None if it fails its checksum."""
    with path.open("rb") as file:
        checksum, left = 0, os.fstat(file.fileno()).st_size - 4
        while left > 0 and (block := file.read(min(left, 1 << 18))):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        if file.read() != checksum.to_bytes(4):
            return None
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # windows are shuffled, so reading ahead is wasted
    end = mapped.rfind(b"\n", 0, -4)
    fingerprint, dropped = json.loads(mapped[end:-4])
    ids = np.frombuffer(memoryview(mapped)[_HASH_BYTES:end], dtype)
    return Tokens(ids, fingerprint, Dropped(dropped))


def _write(path: Path, state: bytes, dtype: np.dtype, build: Build) -> None:
    digest, checksum, dropped = hashlib.sha256(), zlib.crc32(state), Dropped()
    descriptor, draft = tempfile.mkstemp(".partial", path.stem, path.parent)  # with mode 600
    try:
        with writing(path), open(descriptor, "wb") as file:
            file.write(state)
            for part in build(dropped):
                digest.update((ids := np.asarray(part, "<u4")).data)
                checksum = zlib.crc32(stored := ids.astype(dtype).data, checksum)
                file.write(stored)
            end = b"\n" + json.dumps([digest.hexdigest(), dropped]).encode()
            file.write(end + zlib.crc32(end, checksum).to_bytes(4))
        publish(Path(draft), path)
    finally:
        Path(draft).unlink(missing_ok=True)
