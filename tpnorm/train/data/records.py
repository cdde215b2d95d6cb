"""The records of a file, in whichever format it has them, a few at a time."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tpnorm.hf.files import require
from tpnorm.train.data import reader

SPREADSHEETS = {".csv", ".tsv"}
TABLES = {".parquet", ".arrow", ".feather"}
# The fields, any of which makes a spreadsheet's first row a header.
EXAMPLE_FIELDS = ("messages", "conversations", "completion", "instruction", "input_ids")
EXAMPLE_SHAPES = (
    "messages, conversations, prompt and completion, instruction and output, or input_ids"
)
_ARRAY_FIELDS = ("messages", "conversations", "input_ids")
_ROWS_AT_ONCE = 256
_LINES_TO_SEARCH = 10  # for a header
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(dict[str, Any]):
    """It knows which keys its source had more than once."""

    def __init__(self, pairs: Any) -> None:
        super().__init__(pairs := list(pairs))
        self.counts: dict[str, int] = {}
        if len(pairs) > len(self):
            self.counts = Counter(key for key, _ in pairs)


Records = Iterator[tuple[str, Record]]  # each with where it is, for messages


def text_of(record: Record, field: str, where: str) -> str:
    if field not in record:
        keys = ", ".join(repr(key[:40]) for key in itertools.islice(record, 10)) or "none"
        raise ValueError(
            f"{where}: no field {field!r} (it has {keys}). Set --data-field to one with plain "
            f"text. Or every record must be an example, with {EXAMPLE_SHAPES}"
        )
    text = value_of(record, field, where)
    if not isinstance(text, str):
        raise ValueError(
            f"{where}: the field {field!r} is {kind_of(text)}, not a string. Fix the record, or "
            "set --data-field"
        )
    return whole_characters(text, where)


def value_of(record: Record, field: str, where: str) -> Any:
    if (count := record.counts.get(field, 1)) > 1:
        raise ValueError(f"{where}: the field {field!r} appears {count} times. Keep one")
    return record.get(field)


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "an array", bool: "a boolean", str: "a string"}
    kinds |= {int: "a number", float: "a number", type(None): "null"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "binary data")


def whole_characters(text: str, where: str) -> str:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(f"{where}: {half[0]!a} is half of a character. Remove that escape")
    return text


# JSON


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # Python refuses very long ones


_DECODER = json.JSONDecoder(object_pairs_hook=Record, parse_int=_integer, strict=False)
_ESCAPE = re.compile(r"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|u(d[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)
_ONE_A_LINE = 'Each line must be one whole object, such as {"text": "..."}'


def _json_lines(file: Path) -> Records:
    with reader.opened(file) as stream:
        for number, line in enumerate(reader.lines(stream), 1):
            where = f"{file}, line {number}"
            if len(line) > reader.MAX_RECORD:
                raise ValueError(
                    f"{where}: a record may have at most {reader.MAX_RECORD:,} characters. Write "
                    "one record a line, and split this one or save its text as a .txt file"
                )
            line = reader.checked(line, file, number, stream.encoding).lstrip("\ufeff")
            if line.strip():
                yield where, _object_in(line, where)


def _object_in(line: str, where: str) -> Record:
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where}: not JSON at column {error.colno} ({error.msg}). {_ONE_A_LINE}"
        ) from None
    except RecursionError:
        raise ValueError(f"{where}: nested too deeply. {_ONE_A_LINE}") from None
    if not isinstance(record, Record):
        raise ValueError(f"{where}: not a JSON object. {_ONE_A_LINE}")
    return record


def _is_object(line: str) -> bool:
    if len(line) > reader.MAX_RECORD:  # cut short. If it opens as a record, reading gives the error
        return line.lstrip().startswith('{"')
    try:
        return isinstance(_DECODER.decode(line), Record)
    except (ValueError, RecursionError):
        return False


class _GrowingRecord(Record):
    """For a parser that sets one key after the other."""

    def __init__(self) -> None:
        super().__init__(())

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.counts[key] = self.counts.get(key, 1) + 1
        super().__setitem__(key, value)


def _json_array(file: Path) -> Records:
    ijson, number, line = require("ijson", "data"), 0, 1

    def read(size: int) -> bytes:
        nonlocal line
        text = stream.read(size)
        while "\\" in text[-12:] and (more := stream.read(12)):  # so as to cut no escape
            text += more
        reader.checked(text, file, line, stream.encoding)
        for escape in _ESCAPE.finditer(text) if "\\ud" in text.lower() else ():
            if escape[1]:  # the parser would turn it into a question mark
                at = line + text.count("\n", 0, escape.start())
                whole_characters(chr(int(escape[1], 16)), f"{file}, line {at}")
        line += text.count("\n")
        return text.encode()

    with reader.opened(file) as stream:
        source = SimpleNamespace(read=read)
        items = ijson.items(source, "item", map_type=_GrowingRecord, use_float=True)
        try:
            for number, item in enumerate(items, 1):
                if not isinstance(item, Record):
                    raise ValueError(f"{file}, row {number}: not a JSON object")
                yield f"{file}, row {number}", item
        except ijson.JSONError as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"{file}, row {number + 1}: not JSON ({reason})") from None


def _first_character(file: Path) -> str:
    with reader.opened(file) as stream:
        return stream.read(reader.PIECE + 1024).lstrip(" \t\n\ufeff")[:1]


def _looks_like_json_lines(file: Path) -> bool:
    if _first_character(file) != "{":
        return False
    with reader.opened(file) as stream:
        lines = (line.lstrip("\ufeff") for line in reader.lines(stream))
        return all(map(_is_object, itertools.islice(filter(str.strip, lines), 2)))


# Spreadsheets


def _rows(file: Path, field: str) -> Iterator[list[str]]:
    """From the header on, if there is one that names `field` or a field of examples."""
    csv.field_size_limit(max(csv.field_size_limit(), reader.MAX_RECORD))
    with reader.opened(file) as stream:
        lines = (
            reader.checked(line, file, number, stream.encoding)
            for number, line in enumerate(stream, 1)
        )
        filled = (line for line in lines if line.strip() and not line.startswith("sep="))
        for index, line in enumerate(itertools.islice(filled, _LINES_TO_SEARCH)):
            # Excel uses ";" in much of the world.
            for separator in "\t,;" if reader.suffix(file) == ".tsv" else ",;\t":
                header = _header(line, separator, field)
                if not {field, *EXAMPLE_FIELDS} & set(header):
                    continue
                if index:
                    raise ValueError(
                        f"{file} has other lines above its header, {line.strip()[:80]!r}: "
                        "remove them"
                    )
                yield header
                is_spaced = 0 < line.count(separator) == line.count(f"{separator} ")
                yield from csv.reader(
                    lines, delimiter=separator, skipinitialspace=is_spaced, strict=True
                )
                return


def _header(line: str, separator: str, field: str) -> list[str]:
    """In lower case, but for the field's own spelling."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    names = [cell.strip() for cell in cells]
    if field not in names:
        names = [field if name.lower() == field.lower() else name for name in names]
    return [name if name.lower() == field.lower() else name.lower() for name in names]


def has_header_with_tabs(file: Path, field: str) -> bool:
    """As a spreadsheet has that Excel saved as text."""
    with reader.opened(file) as stream:
        names = set(_header(stream.readline(reader.PIECE), "\t", field)) - {""}
    return len(names) > 1 and bool({field, *EXAMPLE_FIELDS} & names)


def _spreadsheet(file: Path, field: str) -> Records:
    rows, number = _rows(file, field), 1
    header = next(rows)
    try:
        for number, row in enumerate(rows, 2):  # as a spreadsheet numbers them
            if not any(map(str.strip, row)):
                continue
            if len(row) < len(header) - header.count("") or any(row[len(header) :]):
                raise ValueError(
                    f"{file}, row {number}: {len(row)} cells, but the header has {len(header)}. "
                    "Put quotes around a cell that holds the separator or a line break"
                )
            record = Record(zip(header, row, strict=False))
            if any(record.get(name) for name in EXAMPLE_FIELDS):
                # A cell cannot be null. These, if empty, would pass for the record's shape.
                shaping = [field, *_ARRAY_FIELDS]
                if record.get("instruction"):
                    shaping.append("completion")
                record |= {name: None for name in shaping if record.get(name) == ""}
            yield f"{file}, row {number}", record
    except csv.Error as error:
        raise ValueError(
            f"{file}, row {number + 1}: {error}. A cell that starts with a quote must end with "
            "one, and double those inside it"
        ) from None


# Parquet and Arrow


def _batches(file: Path) -> Iterator[Any]:
    kind, ipc = reader.binary_kind(file), require("pyarrow.ipc", "data")
    if kind == "parquet":
        parquet = require("pyarrow.parquet", "data")
        with parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    elif kind == "arrow file":
        with require("pyarrow").OSFile(str(file)) as source, ipc.open_file(source) as table:
            yield from map(table.get_batch, range(table.num_record_batches))
    else:
        with require("pyarrow").OSFile(str(file)) as source, ipc.open_stream(source) as table:
            yield from table


def _table(file: Path) -> Records:
    pyarrow, number = require("pyarrow", "data"), 0
    try:
        for batch in _batches(file):
            # No record needs its dates, and Python's cannot hold every one.
            types = enumerate(batch.schema.types)
            undated = batch.select([i for i, kind in types if not pyarrow.types.is_temporal(kind)])
            for start in range(0, len(undated), _ROWS_AT_ONCE):
                for row in undated.slice(start, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    yield f"{file}, row {number}", Record(row.items())
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{file} is truncated or damaged, after row {number}: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{file} has a value after row {number} that fails: {error}") from None


def has_json_extension(file: Path) -> bool:
    return reader.suffix(file) in reader.JSON_LINES | {".json"}


def records_of(file: Path, field: str) -> Callable[[], Records] | None:
    """What reads the file's records, or None if it is one document of prose."""
    suffix = reader.suffix(file)
    if reader.binary_kind(file) is not None:
        return lambda: _table(file)
    if suffix in TABLES:
        with reader.opened(file):  # which names a pointer for what it is
            raise ValueError(f"{file} is truncated, or no {suffix[1:].title()} file")
    if suffix in reader.MARKUP | reader.CODE:
        return None
    if has_json_extension(file) and _first_character(file) == "[":
        return lambda: _json_array(file)
    is_part = reader.JSON_LINES & {suffix.lower() for suffix in file.suffixes}  # as train.jsonl.00
    if has_json_extension(file) or is_part or _looks_like_json_lines(file):
        return lambda: _json_lines(file)
    if suffix in SPREADSHEETS and next(_rows(file, field), None):
        return lambda: _spreadsheet(file, field)
    return None
