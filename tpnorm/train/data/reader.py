"""Reads a file as text, in pieces of bounded size."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tpnorm.hf.files import require

JSON_LINES = {".jsonl", ".ndjson", ".jsonlines"}
JSON = JSON_LINES | {".json"}
SPREADSHEETS = {".csv", ".tsv"}
TABLES = {".parquet", ".arrow", ".feather"}
PLAIN_TEXT = {".txt", ".text"}
DATA = JSON | SPREADSHEETS | TABLES | PLAIN_TEXT
MARKUP = {".md", ".markdown", ".rst", ".tex"}
CODE = {".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".go", ".java", ".js", ".rs", ".ts"}
PIECE = 1 << 16  # characters
MAX_BLANK = 1 << 20  # characters; a longer blank end of a file is not trimmed

# Bytes that do not decode become a lone surrogate, which no valid text has, so that `checked` can
# give the error with its line.
codecs.register_error("tpnorm", lambda error: ("\ud800", cast(UnicodeDecodeError, error).end))
_NOT_TEXT = re.compile("[\0\ud800]")
_UNLIKE_TEXT = re.compile(r"[\0-\b\v\f\x0e-\x1f]|^[^ \n]*\Z")  # a control character, or no words
_ADVICE = (
    "If it is text, save it as UTF-8. If it holds token ids, put Megatron's .idx file beside it, "
    "or name their type with --data-dtype"
)
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
# How files start that are not the text they stand for.
_SIGNATURES = {
    rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": (
        "is a workbook or an office document: save it as CSV or as text"
    ),
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": (
        "was written by torch.save: if it holds token ids, write them with numpy.save"
    ),
    rb"PK\x03\x04|\xfd7zXZ|BZh.1AY|\x1f\x8b|\x28\xb5\x2f\xfd|PAR1\x15|ARROW1\0|.{257}ustar[\0 ]": (
        "is an archive, or compressed in a way that cannot be read: unpack it"
    ),
    rb"%PDF-": "is not text: convert it to text or JSON Lines",
    rb"version https://git-lfs": "is a Git LFS pointer: fetch the data with `git lfs pull`",
    rb"/annex/objects/": "is a git-annex pointer: fetch the data with `git annex get`",
}


def suffix(file: Path) -> str:
    """Return the extension in lower case, as `.jsonl` for `a.JSONL`, `a.jsonl.gz`, `a.jsonl.00`."""
    return Path(re.sub(r"(\.(gz|zstd?|\d+))+$", "", file.name.lower())).suffix


def kind_by_start(file: Path, kinds: dict[bytes, str]) -> str | None:
    """Return the value of `kinds` whose key the file starts with, if any."""
    with file.open("rb") as stream:
        head = stream.read(8)
    return next((kind for start, kind in kinds.items() if head.startswith(start)), None)


def _unpacked(file: Path) -> BinaryIO:
    if (compression := kind_by_start(file, _COMPRESSIONS)) is None:
        return file.open("rb")
    return require("pyarrow", "data").input_stream(str(file), compression=compression)


def check_start(file: Path, head: bytes) -> None:
    """Refuse a file whose first bytes show that it is not the data that it stands for."""
    for signature, problem in _SIGNATURES.items():
        if re.match(signature, head.removeprefix(codecs.BOM_UTF8), re.DOTALL):
            raise ValueError(f"{file} {problem}")


@contextmanager
def opened(file: Path) -> Iterator[TextIO]:
    """Open a file as text, unpacked and with LF line ends. Pass what is read to `checked`."""
    try:
        with _unpacked(file) as stream:
            head = stream.read(4096)
        check_start(file, head)
        encoding = json.detect_encoding(head)
        # An array of 16- or 32-bit token ids is valid UTF-16 or UTF-32 without a byte-order mark.
        if encoding.endswith(("-le", "-be")) and (
            suffix(file) not in DATA | MARKUP | CODE
            or _UNLIKE_TEXT.search(head.decode(encoding, "ignore"))
        ):
            raise ValueError(f"{file} is binary. {_ADVICE}")
        with io.TextIOWrapper(_unpacked(file), encoding, "tpnorm") as text:
            yield text
    except OSError as error:
        if error.errno is not None:  # pyarrow's errors in unpacking have none
            raise
        raise ValueError(f"{file} is truncated or damaged: {error}") from None


def checked(text: str, stream: TextIO, file: Path, line: int) -> str:
    """Return `text`, which starts at that line of `file`, unless it has bytes that are not text."""
    if ("\0" in text or "\ud800" in text) and (bad := _NOT_TEXT.search(text)):
        line += text.count("\n", 0, bad.start())
        encoding = stream.encoding.removesuffix("-sig").upper()
        problem = "a NUL character" if bad[0] == "\0" else f"bytes that are not {encoding}"
        raise ValueError(f"{file}, line {line}: {problem}. {_ADVICE}")
    return text


def whole_text(file: Path) -> str:
    """Return the text of a small file, such as a chat template."""
    with opened(file) as stream:
        return checked(stream.read(), stream, file, 1)


def slices(text: str) -> Iterator[str]:
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def prose(file: Path) -> Iterator[str]:
    """Yield a file's text without byte-order marks or blank lines at its ends, then a newline."""
    line, started = 1, False
    blank = ""  # held back until more text follows it
    with opened(file) as stream:
        while piece := stream.read(PIECE):
            piece = checked(piece, stream, file, line).replace("\ufeff", "")
            line += piece.count("\n")
            piece = blank + piece
            if not started:
                indent = len(piece) - len(piece.lstrip(" \t\n"))
                piece = piece[piece.rfind("\n", 0, indent) + 1 :]
            body = piece if len(blank) > MAX_BLANK else piece.rstrip(" \t\n")
            blank = piece[len(body) :]
            started = started or bool(body)
            yield from slices(body)
    yield "\n"
