"""Tokenises examples and packs them whole into rows, as one stream of 32-bit words for the cache.

A word is a token's id times four, plus `COUNTED` if the loss predicts it, plus `FIRST` if it begins
an example. Each padding token is an example of its own, so that attention has no work on it, and
its position cannot switch LongRoPE. The counts of a `Tally` follow the last row.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.train.data import omissions, reader, records, schemas
from tpnorm.train.data.cache import Cache
from tpnorm.train.data.chat import Chat, ChatTemplate
from tpnorm.train.data.corpus import Batch, Samples
from tpnorm.train.data.dropped import Dropped
from tpnorm.train.data.spellings import best_rendering
from tpnorm.train.data.tokenizer import HuggingFaceTokenizer
from tpnorm.train.data.turns import Span, counted_spans

FIRST, COUNTED, ID_SHIFT = 1, 2, 2
_OPEN_ROWS = 64  # among which an example takes the fullest that has room
MAX_MESSAGES = 4096  # in a chat, since some templates themselves take quadratic time
_LONG_TEXT = 1 << 18  # characters. Longer texts are first counted in pieces, in little memory
_MEND = "Mend or remove such records"


class Tally(NamedTuple):
    """Checkpoints have a hash of the stream, so these counts must keep their meaning."""

    packed: int = 0
    too_long: int = 0
    longest: int = 0
    chats: int = 0
    without_thoughts: int = 0
    without_tools: int = 0


@dataclass
class ExampleStream:
    """Turns the records of `files` into the words of rows."""

    files: Sequence[Path]
    tokenizer: HuggingFaceTokenizer
    template: ChatTemplate
    field: str  # of plain text
    seq_len: int
    all_tokens: bool  # whether prompts count in the loss too

    def rows(self, dropped: Dropped) -> Iterator[np.ndarray]:
        """Yield each row and then the tally, and note in `dropped` what they leave out."""
        for _ in self._examples(Dropped()):
            pass  # a record of the wrong shape is found far sooner than by tokenising
        self.dropped, self._tally = dropped, Counter[str]()  # by the fields of `Tally`
        rows: list[np.ndarray] = []
        for words in self._words():
            self._tally["packed"] += 1
            fitting = [i for i, row in enumerate(rows) if len(row) + len(words) <= self.seq_len]
            if fitting:
                fullest = max(fitting, key=lambda index: len(rows[index]))
                rows[fullest] = np.concatenate([rows[fullest], words])
                continue
            if len(rows) == _OPEN_ROWS:
                yield self._padded(rows.pop(max(range(len(rows)), key=lambda i: len(rows[i]))))
            rows.append(words)
        if not rows:
            raise ValueError(f"no example can be kept.\n{dropped.describe()}")
        yield from map(self._padded, rows)
        yield np.array(Tally(**self._tally), np.uint32)

    def _examples(self, dropped: Dropped) -> Iterator[tuple[str, schemas.Example]]:
        for file in self.files:
            if (rows := records.records_of(file, self.field)) is None:
                raise ValueError(
                    f"{file} is prose, but other files of this data hold examples, such as chats: "
                    "train on one kind, or make records of the prose"
                )
            for where, record in rows:
                if schemas.is_plain_text(record, self.field):
                    if (text := records.text_of(record, self.field, where, dropped)).strip():
                        yield where, schemas.Completion("", text)
                    continue
                try:
                    example = schemas.example_of(record)
                except ValueError as error:
                    raise ValueError(f"{where}: {error}") from None
                if isinstance(example, Chat) and len(example.messages) > MAX_MESSAGES:
                    dropped.note(f"the chat has over {MAX_MESSAGES:,} messages", where, _MEND)
                elif schemas.has_empty_answer(example):
                    dropped.note("an answer is empty", where, _MEND)
                else:
                    yield where, example

    def _tokenise(self, example: schemas.Example, where: str) -> schemas.Tokenised | None:
        """The example's ids and which of them count, or None if it is left out."""
        tokenizer = self.tokenizer
        if isinstance(example, schemas.Tokenised):
            rows = tokenizer.embedding_rows
            if wrong := [token for token in example.ids if not 0 <= token < rows]:
                raise ValueError(f"the id {wrong[0]} is outside the model's {rows} tokens")
            return example if self._fits(len(example.ids), where) else None
        if isinstance(example, Chat):
            return self._tokenise_chat(example, where)
        text = example.prompt + example.completion
        prefix, suffix = tokenizer.prefix_for(text), tokenizer.suffix_for(text)
        if (encoded := self._encode(text, where, len(prefix) + len(suffix))) is None:
            return None
        counted = _overlaps(encoded[1], [(len(example.prompt), len(text))])
        counted = [False] * len(prefix) + counted + [True] * len(suffix)
        return schemas.Tokenised([*prefix, *encoded[0], *suffix], counted)

    def _tokenise_chat(self, given: Chat, where: str) -> schemas.Tokenised | None:
        chat, text, lost = best_rendering(self.template, given)
        for part in chat.ignored:
            self.dropped.note(f"there is {part}, which is ignored", where, "Remove it")
        for part in lost:
            fix = "To keep that, name another template with --chat-template"
            self.dropped.note(f"the chat template leaves out {part}", where, fix)
        if lost.get(omissions.CALLS):  # without any of them, the answers would make no sense
            return None
        self._tally["chats"] += 1
        self._tally["without_thoughts"] += omissions.lacks_final_thoughts(given, text)
        if omissions.TOOLS in lost:
            without = self.template.attempt(chat._replace(tools=None), chat.messages)
            self._tally["without_tools"] += bool(chat.tools) and without == text
        if (encoded := self._encode(text, where)) is None:
            return None
        spans = [] if self.all_tokens else counted_spans(self.template, chat, text)
        return schemas.Tokenised(encoded[0], _overlaps(encoded[1], spans))

    def _encode(self, text: str, where: str, added: int = 0) -> tuple[list[int], list[Span]] | None:
        """The ids and their spans in `text`, or None if they and `added` more overflow a row."""
        records.whole_characters(text, "its text")
        if len(text) > _LONG_TEXT:
            length = sum(map(np.size, self.tokenizer.encode_pieces(reader.slices(text))))
            if not self._fits(length + added, where):
                return None
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        self.tokenizer.checked(ids, "its text")
        return (ids, offsets) if self._fits(len(ids) + added, where) else None

    def _fits(self, length: int, where: str) -> bool:
        """Whether an example of `length` tokens fits in a row. One that does not is counted."""
        longest = self._tally["longest"] = max(self._tally["longest"], length)
        if length > self.seq_len:
            self._tally["too_long"] += 1
            fix = f"All fit in --seq-len {longest}"
            self.dropped.note(f"the example is longer than --seq-len {self.seq_len}", where, fix)
        return length <= self.seq_len

    def _words(self) -> Iterator[np.ndarray]:
        """Yield the words of each example that is kept."""
        for where, example in self._examples(self.dropped):
            try:
                tokens = self._tokenise(example, where)
            except ValueError as error:
                raise ValueError(f"{where}: {error}") from None
            if tokens is None:
                continue
            counted = np.array(tokens.counted, bool) | self.all_tokens
            counted[:1] = False  # nothing of its own example comes before it
            if not counted.any():
                self.dropped.note("no answer or other token counts in the loss", where, _MEND)
                continue
            words = (np.array(tokens.ids, np.uint32) << ID_SHIFT) + np.uint32(COUNTED) * counted
            words[0] += FIRST
            yield words

    def _padded(self, row: np.ndarray) -> np.ndarray:
        return np.pad(row, (0, self.seq_len - len(row)), constant_values=FIRST)


def _overlaps(tokens: list[Span], spans: list[Span]) -> list[bool]:
    """For each token, whether any of its characters is in one of the `spans`."""
    starts, stops = np.array(tokens, np.int64).reshape(-1, 2).T
    firsts, lasts = np.sort(np.array(spans, np.int64).reshape(-1, 2), axis=0).T
    return (firsts.searchsorted(stops) > lasts.searchsorted(starts, "right")).tolist()


class PackedExamples(Samples):
    """The rows of `stream`, of which the last `eval_fraction` is held out.

    A batch is `(input_ids, labels, position_ids)`. The positions restart with each example.
    """

    is_packed = True

    def __init__(self, stream: ExampleStream, *, seed: int, eval_fraction: float, cache: Cache):
        tokenizer, template, seq_len = stream.tokenizer, stream.template, stream.seq_len
        key = [tokenizer.fingerprint, tokenizer.embedding_rows, stream.field, seq_len]
        key += [stream.all_tokens, template.text, template.pretrained.special_tokens_map]
        words = cache.tokens(stream.rows, stream.files, key, largest=2**32 - 1)
        size = len(words.ids) - len(Tally._fields)
        self.tally, self.rows = Tally(*words.ids[size:].tolist()), size // seq_len
        self.eval_samples = int(self.rows * eval_fraction)
        self.train_samples = self.rows - self.eval_samples
        split = self.train_samples * seq_len
        super().__init__(words._replace(ids=words.ids[:size]), split, seq_len, seed)

    def describe(self) -> str | None:
        said = f"{self.tally.packed:,} examples in {self.rows:,} rows"
        return said + (f". {self.dropped.describe()}" if self.dropped else ", and none too long")

    def _batch(self, tokens: np.ndarray, windows: Sequence[int]) -> Batch:
        words = torch.from_numpy(self._windows(tokens, windows, fill=FIRST))
        ids, index = words >> ID_SHIFT, torch.arange(self.seq_len)
        starts = (index * (words & FIRST)).cummax(1).values
        return ids, ids.masked_fill(words & COUNTED == 0, IGNORE_INDEX), index - starts
