"""Finds and opens files of token ids: Megatron's, NumPy's, llm.c's and those with no header.

Opening one reads its header, and checks it against the file's size. No token is read here.
"""

import codecs
import math
import os
import re
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from tpnorm.train.data import reader
from tpnorm.train.data.data_sets import DESCRIPTION, Choice, check_shards

RAW_DTYPES = ("uint16", "uint32", "int32", "int64")  # for --data-dtype
_SUFFIXES = {".bin", ".npy", ".ds"}  # the last is datatrove's, which has no header
_TEXT_SUFFIXES = reader.DATA | reader.MARKUP | reader.CODE
_NUMPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK\x03\x04"  # of .npz, and of what torch.save writes
# llm.c's header is 256 int32s: a magic number that gives the dtype, a version, and the length.
_LLMC_DTYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_LLMC_HEADER_BYTES = 1024
# The index, as megatron/core/datasets/indexed_dataset.py writes it: a magic string, a version, a
# dtype's code and two counts. Then come each sequence's int32 length, each sequence's int64 byte
# offset, an int64 for each document, and in multimodal files a byte for each sequence.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_START = (b"MMIDIDX\0\0", 1)
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}

_TOKENIZER_FILE = re.compile(r"tokenizer.*|vocab\.\w+|merges\.txt|.*_tokens(_map)?\.json")
# How the names of other integer arrays end, as in attention_mask.npy and doc_lengths_00.npy.
_SIDE_ARRAY = re.compile(
    r"(?<![a-z])(masks?|labels|len(gth)?s|offsets|idx|index|indices|(position|token_type)_ids)"
    r"([-_.]part)?[-_.\d]*$"
)
_SHARE_OF_A_FOLDER = 0.9  # text outweighs this, where the tokens were made from it
_TRAINING = {"train", "training"}
_VALIDATION = {"val", "valid", "validation", "dev", "eval"}
_HELD_OUT = _VALIDATION | {"test"}
_HELD_OUT_NAME = re.compile(rf"({'|'.join(_HELD_OUT)})[-_\d]*(text_document)?(/|$)")


class TokenFile(NamedTuple):
    """An array of token ids that starts at byte `offset` of `path`, and fills the rest of it."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0
    order: Literal["C", "F"] = "C"
    is_raw: bool = False  # whether only --data-dtype says what `dtype` is

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def file_bytes(self) -> int:
        return self.offset + self.length * self.dtype.itemsize


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LLMC_HEADER_BYTES)


def _is_text(head: bytes) -> bool:
    """Whether a file starts as UTF-8 does. Wider ids soon have a zero or an invalid byte."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    return bool(text) and "\0" not in text and "\ufffd" not in text


def _has_index(path: Path) -> bool:
    return path.suffix == ".bin" and path.with_suffix(".idx").exists()


def megatron_bin(path: Path) -> Path | None:
    """Return the `.bin` file that `path` stands for, if it is Megatron's prefix or index."""
    if path.suffix == ".idx" and path.is_file():
        is_index = _head(path).startswith(_INDEX_START[0]) or path.with_suffix(".bin").exists()
        return path.with_suffix(".bin") if is_index else None
    # Megatron keeps the indices of its samples in a folder that has the prefix's own name.
    if not path.exists() or (path.is_dir() and os.listdir(path) == ["cache"]):
        tokens = Path(f"{path}.bin")
        return tokens if tokens.exists() or Path(f"{path}.idx").exists() else None
    return None


def without_companions(paths: Sequence[Path]) -> list[Path]:
    """Drop what a shell's `*` lists beside a Megatron `.bin` file: its index and its cache."""
    named = set(paths)
    return [path for path in paths if not (path.exists() and megatron_bin(path) in named)]


def side_arrays(files: Collection[Path]) -> list[Path]:
    """Return those of `files` that by their names describe the others' tokens, as a mask does."""
    named = [file for file in files if _SIDE_ARRAY.search(file.stem.lower())]
    return named if len(named) < len(files) else []


def is_token_file(path: Path, raw_dtype: str | None) -> bool:
    """Whether `path` holds token ids. `raw_dtype` is the value of `--data-dtype`."""
    suffix = reader.suffix(path)
    if suffix in _TEXT_SUFFIXES:
        return False
    if suffix in (".npy", ".npz") or _has_index(path):
        return True
    head = _head(path)
    if raw_dtype:  # a blend may also have text, under any name
        return suffix in _SUFFIXES or not _is_text(head)
    return head.startswith((_NUMPY_MAGIC, *_LLMC_DTYPES))


def open_token_file(path: Path, raw_dtype: str | None) -> TokenFile:
    """Return where the ids in `path` are, or raise a `ValueError` that names it."""
    head, size, source = _head(path), path.stat().st_size, "its header"
    if _has_index(path):
        file, source = _megatron(path), str(path.with_suffix(".idx"))
    elif head.startswith(_NUMPY_MAGIC):
        file = _numpy(path)
    elif head[:4] in _LLMC_DTYPES:
        length = int.from_bytes(head[8:12], "little")
        file = TokenFile(path, np.dtype(_LLMC_DTYPES[head[:4]]), (length,), _LLMC_HEADER_BYTES)
    else:
        file, source = _raw(path, head, size, raw_dtype), f"--data-dtype {raw_dtype}"
    if file.dtype.kind not in "iu":
        raise ValueError(
            f"{path} holds values of type {file.dtype}, but token ids are integers: save them as "
            "one array of uint16 or uint32"
        )
    if not 1 <= len(file.shape) <= 2:
        raise ValueError(f"{path} has the shape {file.shape}, not [tokens] or [rows, tokens]")
    if size != file.file_bytes:
        problem = "is truncated" if size < file.file_bytes else "is too long"
        raise ValueError(
            f"{path} {problem}: it has {size:,} bytes, and by {source} it should have "
            f"{file.file_bytes:,}. Copy or write it again"
        )
    if not file.length:
        raise ValueError(f"{path} holds no tokens: write it again, or remove it")
    return file


def _megatron(path: Path) -> TokenFile:
    """Read the index's header and last sequence, since the sequences lie one after the other."""
    index = path.with_suffix(".idx")
    head, size = _head(index), index.stat().st_size
    reader.check_start(index, head)
    if size < _INDEX_HEADER.size:
        raise ValueError(f"{index} is truncated: it has {size} bytes. Copy or write it again")
    magic, version, code, sequences, documents = _INDEX_HEADER.unpack_from(head)
    if (magic, version) != _INDEX_START or code not in _INDEX_DTYPES:
        raise ValueError(f"{index} is damaged, or no index in Megatron's memory-mapped format")
    expected = _INDEX_HEADER.size + 12 * sequences + 8 * documents
    if size not in (expected, expected + sequences):
        raise ValueError(
            f"{index} is truncated or damaged: it has {size:,} bytes, and by its header it should "
            f"have {expected:,}. Copy or write it again"
        )
    dtype = np.dtype(_INDEX_DTYPES[code])
    if not sequences:
        return TokenFile(path, dtype, (0,))
    (length,) = np.fromfile(index, "<i4", 1, offset=_INDEX_HEADER.size + 4 * (sequences - 1))
    (start,) = np.fromfile(index, "<i8", 1, offset=_INDEX_HEADER.size + 12 * sequences - 8)
    return TokenFile(path, dtype, (int(start) // dtype.itemsize + int(length),))


def _numpy(path: Path) -> TokenFile:
    npy = np.lib.format
    with path.open("rb") as file:
        try:
            is_first_version = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(file)
        except Exception as error:  # the header is Python's syntax, with all its kinds of error
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
        return TokenFile(path, dtype, shape, file.tell(), "F" if is_fortran else "C")


def _raw(path: Path, head: bytes, size: int, raw_dtype: str | None) -> TokenFile:
    is_packed = path.suffix in (".gz", ".zst", ".zstd") or head.startswith(_ZIP_MAGIC)
    is_text = _is_text(head)
    if is_packed or is_text:  # other signatures could be the bytes of a first token
        reader.check_start(path, head)
    if reader.suffix(path) in _TEXT_SUFFIXES or is_text:
        raise ValueError(
            f"{path} holds text, but is read with files of tokens. To train on both, name each "
            "as a path of its own, and blend them with --data-weights"
        )
    if raw_dtype is None:
        lacks = "NumPy's header" if path.suffix == ".npy" else f"{path.stem}.idx beside it"
        raise ValueError(
            f"{path} is truncated, or lacks {lacks}, so the type of its ids is unknown. If it "
            "holds only ids, name their type with --data-dtype"
        )
    dtype = np.dtype(raw_dtype).newbyteorder("<")
    return TokenFile(path, dtype, (-(-size // dtype.itemsize),), is_raw=True)


def in_folder(folder: Path, paths: Sequence[Path], choice: Choice) -> list[Path]:
    """Return one split of the token files among a folder's `paths`, or none if it is for text."""
    indexed = {file for path in paths if path.suffix == ".idx" and (file := megatron_bin(path))}
    # Arrays beside Megatron's files are the indices of its samples.
    suffixes = {".bin"} if indexed else _SUFFIXES
    tokens = {path for path in paths if reader.suffix(path) in suffixes and _may_hold_ids(path)}
    tokens -= {*side_arrays(tokens)}
    if not tokens:
        return []
    text = [
        path
        for path in paths
        if reader.suffix(path) in _TEXT_SUFFIXES
        and not (DESCRIPTION.fullmatch(path.name) or _TOKENIZER_FILE.fullmatch(path.name))
    ]
    token_bytes, text_bytes = (
        sum(path.stat().st_size for path in kind if path.is_file()) for kind in (tokens, text)
    )
    if token_bytes < _SHARE_OF_A_FOLDER * (token_bytes + text_bytes):
        return []
    files = sorted(tokens | indexed)  # an index whose tokens are missing is refused later
    chosen = _split(folder / (choice.config or ""), files, choice)
    check_shards(map(str, files), map(str, chosen))
    return chosen


def _may_hold_ids(path: Path) -> bool:
    """Whether `path` may be a token file, even a damaged one, and is no weights or embeddings."""
    if not path.is_file():
        return not path.exists()  # a broken link is a missing shard
    with suppress(ValueError):
        return _numpy(path).dtype.kind != "f"
    return not _head(path).startswith(_ZIP_MAGIC)


def _split(folder: Path, files: list[Path], choice: Choice) -> list[Path]:
    """Return the `files` under `folder` that belong to the split, by the words in their names."""
    names = {f: f.relative_to(folder).with_suffix("") for f in files if f.is_relative_to(folder)}
    if not names:
        raise ValueError(f"it has no token files in a subfolder {choice.config!r}")
    words = {file: {*re.findall("[a-z]+", str(name).lower())} for file, name in names.items()}
    if choice.split:
        named = re.compile(rf"(?<![a-z]){re.escape(choice.split)}(?![a-z])", re.IGNORECASE)
        if chosen := [file for file, name in names.items() if named.search(str(name))]:
            return chosen
        if choice.split != "train":
            raise ValueError(f"none of its token files is named for the split {choice.split!r}")
    # A file such as dev_tools.bin is held out only where others are named for training.
    has_training = any(own & _TRAINING for own in words.values())
    held_out = {
        file
        for file, name in names.items()
        if (has_training and words[file] & _HELD_OUT and not words[file] & _TRAINING)
        or _HELD_OUT_NAME.match(str(name))
    }
    if choice.is_held_out:
        chosen = sorted(file for file in held_out if words[file] & _VALIDATION) or sorted(held_out)
    else:
        chosen = [file for file in names if file not in held_out]
    return chosen or list(names)
