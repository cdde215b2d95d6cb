"""The documents of all files as one stream of tokens, each between its BOS and its EOS."""

import enum
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from numpy.typing import ArrayLike

from tpnorm.train.data import reader, records
from tpnorm.train.data.files import listed, warn
from tpnorm.train.data.splice import UncuttableError
from tpnorm.train.data.tokenizer import Tokenizer

DEFAULT_FIELD = "text"
# Short documents are tokenised in parallel, in batches of up to these sizes.
BATCH_CHARACTERS = 1 << 19
BATCH_DOCUMENTS = 1024
_SHORT = 2  # pieces
_TAIL = 1024  # characters at the end of a long document, in which its EOS is looked for


class Correction(enum.Flag):
    """The ways in which tpnorm's first release gave wrong tokens. The cache stores the values."""

    SPECIAL_TOKENS = 1
    JSON_LINES = 2
    CARD = 4
    TOKENIZER_CLASS = 8
    SPREADSHEET = 16
    EXAMPLES = 32


REASONS = {
    Correction.SPECIAL_TOKENS: "text that has its BOS or EOS already gets no second one",
    Correction.JSON_LINES: "JSON Lines under another extension are no longer read as prose",
    Correction.SPREADSHEET: "a CSV or TSV file with the text field is no longer read as prose",
    Correction.EXAMPLES: "chats and other examples are packed, and no longer read as prose",
    Correction.CARD: "a data set's README card is left out",
    Correction.TOKENIZER_CLASS: (
        "the tokenizer follows tokenizer.json, which the class that transformers picks contradicts"
    ),
}


def once_prose(file: Path) -> Correction:
    """Why the first release took this file of records for prose, if it did."""
    if records.has_json_extension(file) or reader.binary_kind(file):
        return Correction(0)
    is_spreadsheet = reader.suffix(file) in records.SPREADSHEETS
    return Correction.SPREADSHEET if is_spreadsheet else Correction.JSON_LINES


class TokenStream:
    """Iterating gives the ids in parts, and collects in `corrections` those that applied.

    With `corrected=False` it gives the tokens that the first release did.
    """

    def __init__(
        self, files: Sequence[Path], tokenizer: Tokenizer, field: str, *, corrected: bool
    ) -> None:
        self.files = files
        self.tokenizer = tokenizer
        self.field = field
        self.corrected = corrected
        self.corrections = Correction(0)
        self.identity = [[tokenizer.fingerprint, tokenizer.usable_size], field, corrected]
        self.largest = tokenizer.vocab_size - 1

    def check(self) -> None:
        """Read everything. That is far faster than tokenising, so a bad line is found early."""
        if self.corrected and self.field != DEFAULT_FIELD:
            self._check_field_is_used()
        if not sum(1 for _, pieces in self._documents() for _ in pieces):
            raise ValueError(f"--data is empty: there is no text in {listed(self.files) or 'it'}")

    def __iter__(self) -> Iterator[ArrayLike]:
        batch: list[tuple[str, str]] = []  # where each is, and its text
        characters = 0
        for where, pieces in self._documents():
            head = list(islice(pieces, _SHORT + 1))
            is_short = len(head) <= _SHORT
            if is_short:
                batch.append((where, "".join(head)))
                characters += sum(map(len, head))
            if not is_short or characters >= BATCH_CHARACTERS or len(batch) >= BATCH_DOCUMENTS:
                yield from self._short_documents(batch)
                batch = []
                characters = 0
            if not is_short:
                try:
                    for ids in self._long_document(head, pieces):
                        yield self.tokenizer.checked(ids, where)
                except UncuttableError as error:
                    raise ValueError(f"{where}: {error}") from None
        yield from self._short_documents(batch)

    def warn_of_spreadsheets_read_as_prose(self) -> None:
        saved_as_text = []
        for file in self.files:
            suffix = reader.suffix(file)
            if suffix in records.SPREADSHEETS and not records.records_of(file, self.field):
                warn(
                    f"{file} has no column {self.field!r}, and is read as prose. --data-field "
                    f"names a column of text, and examples need {records.EXAMPLE_SHAPES}."
                )
            elif suffix in reader.PLAIN_TEXT and records.has_header_with_tabs(file, self.field):
                saved_as_text.append(file)
        if saved_as_text:
            warn(
                f"{listed(saved_as_text)}: this starts as a spreadsheet does, but is read as "
                "prose. To read its rows, give it the extension .tsv."
            )

    def _check_field_is_used(self) -> None:
        if not any(records.records_of(file, self.field) for file in self.files):
            raise ValueError(
                f"--data-field is {self.field}, but no file of --data has records with it, so all "
                f"of {listed(self.files)} would be read as prose. Name the files of records in "
                "--data, or leave --data-field out"
            )

    def _documents(self) -> Iterator[tuple[str, Iterator[str]]]:
        """For each document that is not blank, where it is and its pieces."""
        for file in self.files:
            read = records.records_of(file, self.field)
            if read is not None and (correction := once_prose(file)):
                self.corrections |= correction if self.corrected else Correction(0)
                read = read if self.corrected else None
            if read is not None:
                for where, record in read():
                    if (text := records.text_of(record, self.field, where)).strip():
                        yield where, reader.slices(text)
            elif any(piece.strip() for piece in reader.prose(file)):
                yield str(file), reader.prose(file)

    def _short_documents(self, batch: list[tuple[str, str]]) -> Iterator[ArrayLike]:
        encoded = self.tokenizer.encode_batch([text for _, text in batch])
        for (where, text), ids in zip(batch, encoded, strict=True):
            for part in (self._prefix(text), ids, self._suffix(text)):
                yield self.tokenizer.checked(part, where)

    def _long_document(self, head: list[str], rest: Iterator[str]) -> Iterator[ArrayLike]:
        tail = ""

        def pieces() -> Iterator[str]:
            nonlocal tail
            for piece in chain(head, rest):
                tail = (tail + piece[-_TAIL:])[-_TAIL:]
                yield piece

        yield self._prefix("".join(head))
        yield from self.tokenizer.encode_pieces(pieces())
        yield self._suffix(tail)

    def _prefix(self, text: str) -> list[int]:
        """What goes before a document that starts with `text`."""
        if self.corrected and self.tokenizer.starts_with_bos(text):
            self.corrections |= Correction.SPECIAL_TOKENS
            return []
        return self.tokenizer.prefix

    def _suffix(self, text: str) -> list[int]:
        """What follows a document that ends with `text`. A chat may end in EOS and a newline."""
        if self.corrected and self.tokenizer.ends_with_eos(text):
            self.corrections |= Correction.SPECIAL_TOKENS
            return []
        return self.tokenizer.suffix
