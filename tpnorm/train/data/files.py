"""Which files `--data` means."""

import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tpnorm.train.data import data_sets, schemas
from tpnorm.train.data.reader import CODE, JSON_LINES, MARKUP, PLAIN_TEXT
from tpnorm.train.data.records import SPREADSHEETS, records_of

# A list of what to take, not of what to leave: logs, checkpoints and the token cache appear in
# folders while a run goes on, and must not change its corpus.
_TAKEN = PLAIN_TEXT | MARKUP | CODE | JSON_LINES
_RUN_LOGS = ("metrics.jsonl", "metrics.previous.jsonl")

# Data sets come in these too, which a folder's listing leaves out.
_TABLES = {".parquet", ".arrow", ".feather", ".csv", ".tsv", ".json"}
_ARCHIVES = {".gz", ".zst", ".zstd", ".xz", ".bz2", ".zip", ".tar"}
# The files that tell about a folder's content.
_PAPERWORK = re.compile(r"readme|licen[cs]e|copying|notice|citation|changelog|requirements", re.I)
# The YAML header that the hub puts on a data set's README.md.
_CARD_HEADER = re.compile(
    rb"(\xef\xbb\xbf)?\s*---\r?\n((?!---).*\n)*?(license|language|dataset_info|configs|"
    rb"pretty_name|task_categories|size_categories|annotations_creators):"
)
_NO_CHOICE = data_sets.Choice()


class Found(NamedTuple):
    files: list[Path]  # in order, and once each
    cards: list[Path]  # those among them that describe a data set, and are no part of it
    skipped: list[Path]  # what else the folders hold

    @property
    def data(self) -> list[Path]:
        cards = set(self.cards)
        return [file for file in self.files if file not in cards]

    def warn_of_skipped(self) -> None:
        left_out = self.cards + self.skipped
        if left_out:
            warn(f"--data: left out {listed(left_out)}. To read such a path, name it in --data.")


def warn(message: str) -> None:
    """On the first rank."""
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).warning(message)


def find_files(
    paths: Sequence[Path] | None, choice: data_sets.Choice = _NO_CHOICE, field: str = "text"
) -> Found:
    """The files that `paths` name or hold. By default, the standard library's sources."""
    if paths is None:
        return Found(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), [], [])
    files: dict[str, Path] = {}
    cards: list[Path] = []
    skipped: list[Path] = []
    named = {os.path.realpath(path) for path in paths}
    flag, has_data_set = choice.flags[0], False
    for path in map(Path, paths):
        found = [path]
        if data_sets.is_hub_name(path):
            found, has_data_set = data_sets.on_hub(str(path), choice), True
        elif path.is_dir():
            others: list[Path] = []
            found = list(_walk(path, others, set()))
            unread = [file for file in others if _is_data_in_another_format(file)]
            own_cards = _cards(found, unread)
            unread = [file for file in unread if os.path.realpath(file) not in named]
            if choice.config or choice.split or _is_data_set(found, own_cards, unread, field):
                found, has_data_set = data_sets.in_folder(path, choice), True
                skipped += data_sets.passed_over(path, choice, chosen=set(found))
            elif not found:
                raise ValueError(
                    f"{flag} {path} holds no text files (such as *.txt, *.md or *.jsonl): "
                    f"to read files of another extension, name them in {flag}"
                )
            else:
                cards += [card for card in own_cards if os.path.realpath(card) not in named]
                skipped += others
        for file in found:
            if not file.exists():
                raise ValueError(f"{flag} {file} does not exist")
            if not file.is_file():
                raise ValueError(f"{flag} {file} is a pipe or a device: save its text to a file")
            files.setdefault(os.path.realpath(file), file)
    if choice.split and not has_data_set:
        raise ValueError(f"{choice.flags[1]} needs a data set's folder or name in {flag}")
    skipped = [path for path in skipped if os.path.realpath(path) not in files]
    return Found(list(files.values()), cards, skipped)


def listed(paths: Sequence[Path]) -> str:
    """The first few, for a message."""
    rest = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + rest


def _is_data_in_another_format(file: Path) -> bool:
    if file.name in _RUN_LOGS or file.name == "checkpoint.json":
        return False
    is_part = JSON_LINES & {suffix.lower() for suffix in file.suffixes}  # such as train.jsonl.00
    return file.suffix.lower() in _TABLES | _ARCHIVES or bool(is_part)


def _is_paperwork(file: Path) -> bool:
    return _PAPERWORK.fullmatch(file.stem) is not None


def _is_data(file: Path) -> bool:
    """Unlike a data set's notes and scripts."""
    return file.suffix.lower() in JSON_LINES | PLAIN_TEXT and not _is_paperwork(file)


def _is_metadata(file: Path, field: str) -> bool:
    """By its name, or as a spreadsheet that holds no records and is not named for a split."""
    if file.stem.lower() == "metadata":
        return True
    if file.suffix.lower() not in SPREADSHEETS or data_sets.is_named_for_a_split(file):
        return False
    return records_of(file, field) is None


def _cards(found: list[Path], unread: list[Path]) -> list[Path]:
    """Each README.md that has the hub's header, and data in or below its folder."""
    readmes = [file for file in found if file.name.lower() == "readme.md" and file.is_file()]
    if not readmes:
        return []
    with_data = {folder for file in (*filter(_is_data, found), *unread) for folder in file.parents}
    return [file for file in readmes if file.parent in with_data and _has_card_header(file)]


def _has_card_header(file: Path) -> bool:
    with file.open("rb") as stream:
        return _CARD_HEADER.match(stream.read(1 << 16)) is not None


def _is_data_set(found: list[Path], cards: list[Path], unread: list[Path], field: str) -> bool:
    """Unlike a folder of text, a data set has splits, of which one is read.

    It is a folder whose text files only describe its data, or hold examples such as chats.
    """
    only_notes = all(map(_is_paperwork, found))
    if cards and not only_notes and not any(map(_is_data, found)):
        # Markup or code is itself the data if all that lies beside it is a list of metadata.
        # A Python file beside the card is the data set's own script.
        scripts = {script for card in cards for script in card.parent.glob("*.py")}
        has_content = any(not _is_paperwork(file) and file not in scripts for file in found)
        only_notes = not (has_content and all(_is_metadata(file, field) for file in unread))
    json_lines = [file for file in found if file.suffix.lower() in JSON_LINES]
    return bool(unread and only_notes) or schemas.holds_examples(json_lines, field)


def _walk(folder: Path, skipped: list[Path], seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # links can form a loop
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir():
            if (path / "tokenizer_config.json").exists():  # a model, with its merges.txt
                skipped.append(path)
            else:
                yield from _walk(path, skipped, seen)
        elif path.suffix.lower() in _TAKEN and path.name not in _RUN_LOGS:
            yield path
        else:
            skipped.append(path)
