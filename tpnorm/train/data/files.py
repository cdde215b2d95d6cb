"""Finds the files that `--data` means."""

import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from tpnorm.train.data import data_sets, reader, token_files
from tpnorm.train.data.data_sets import DESCRIPTION, Choice, Found
from tpnorm.train.data.schemas import holds_examples

# What a folder of text gives. Logs, checkpoints and caches that appear in it are not among these.
_TAKEN = reader.PLAIN_TEXT | reader.JSON_LINES | reader.MARKUP | reader.CODE
_RUN_LOGS = ("metrics.jsonl", "metrics.previous.jsonl")
# A key in the YAML header that the hub puts on a data set's README.md.
_CARD_HEADER = re.compile(
    r"\s*---\n((?!---).*\n)*?(license|language|dataset_info|configs|"
    r"pretty_name|task_categories|size_categories|annotations_creators):"
)
# The words by which `datasets` knows a split, as in wiki.train.txt, test_sft.jsonl and dev/a.txt.
_SPLIT_NAME = re.compile(
    r"(?:^|[./])(?P<stem>[^./]*?[-_ \d])??"
    r"(?:(?P<train>train(ing)?)|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)[-._ \d/]"
)
_TRAIN = re.compile(r"(^|[./])train([./]|[-_]?\d)")  # train.csv, but not train_results.json
_HELD_OUT = ("test", "validation", "valid", "val", "eval")  # splits even with no train beside them
_MAX_NOTES = 10  # text files beside a data set's splits. More may be the corpus that is meant


def listed(paths: Sequence[Path]) -> str:
    """Name the first few paths, for a message."""
    rest = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + rest


def find_files(paths: Sequence[Path] | None, choice: Choice, field: str) -> Found:
    """Return the files that `paths` name or hold, once each, or for None Python's own sources."""
    if paths is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), []
    sources, skipped = find_sources(paths, choice, field, may_overlap=True)
    return [file for files in sources.values() for file in files], skipped


def find_sources(
    paths: Sequence[Path], choice: Choice, field: str, *, may_overlap: bool
) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Return the files that each of `paths` adds to those before it, and the paths left out.

    A path that adds none is refused. Unless `may_overlap`, so is one that repeats any file.
    """
    flag = "--eval-data" if choice.is_held_out else "--data"
    paths = token_files.without_companions([Path(path) for path in paths])
    if choice.split and paths and all(token_files.megatron_bin(p) or p.is_file() for p in paths):
        raise ValueError(f"the split {choice.split!r} needs a data set's folder or name in {flag}")
    sources: dict[Path, list[Path]] = {}
    owners: dict[str, Path] = {}  # the path that gave each file
    skipped: list[Path] = []
    for path in paths:
        found, left_out = _files_of(path, choice, field, flag)
        files: dict[str, Path] = {}
        for file in found:
            files.setdefault(os.path.realpath(file), file)
        repeated = [name for name in files if name in owners]
        if repeated and (len(repeated) == len(files) or not may_overlap):
            advice = (
                "" if choice.is_held_out else ". To see a source more often, use --data-weights"
            )
            raise ValueError(
                f"{flag} names {files[repeated[0]]} twice, by {owners[repeated[0]]} and by {path}: "
                f"name it once{advice}"
            )
        sources[path] = [file for name, file in files.items() if name not in owners]
        owners |= {name: path for name in files if name not in owners}
        skipped += left_out
    return sources, [path for path in skipped if os.path.realpath(path) not in owners]


def _files_of(path: Path, choice: Choice, field: str, flag: str) -> Found:
    """Return the files that one path of `flag` stands for."""
    found, left_out = [path], list[Path]()
    try:
        if tokens := token_files.megatron_bin(path):
            found = [tokens]
        elif data_sets.is_hub_name(path):
            found, left_out = data_sets.on_hub(str(path), choice)
        elif path.is_dir():
            found, left_out = _in_folder(path, choice, field)
    except ValueError as error:
        raise ValueError(f"{flag} {path}: {error}. Or name the files to read") from None
    for file in found:
        if not file.exists():
            is_weight = re.fullmatch(r"[\d.]+", str(file))  # as in Megatron's --data-path
            advice = ". Weights go in --data-weights" if is_weight else ""
            raise ValueError(f"{flag} {file} does not exist{advice}")
        if not file.is_file():
            raise ValueError(f"{flag} {file} is a pipe or a device: save its text to a file")
    return found, left_out


def _in_folder(folder: Path, choice: Choice, field: str) -> Found:
    """Return one split if the folder is a data set or holds tokens, and otherwise all its text."""
    paths = list(_walk(folder, set()))
    if tokens := token_files.in_folder(folder, paths, choice):
        used = {*tokens, *(file.with_suffix(".idx") for file in tokens)}
        return tokens, [path for path in paths if path not in used]
    content = [p for p in paths if not DESCRIPTION.fullmatch(p.name) and p.stem != "metadata"]
    text = [path for path in content if path.suffix.lower() in _TAKEN]
    data = [path for path in content if reader.suffix(path) in reader.DATA]
    with_data = {parent for p in paths if reader.suffix(p) in reader.DATA for parent in p.parents}
    readmes = [p for p in paths if p.name.lower() == "readme.md" and p.parent in with_data]
    cards = [p for p in readmes if p.is_file() and _CARD_HEADER.match(next(reader.prose(p)))]
    names = {path: str(path.relative_to(folder)) for path in data}
    splits = {p: match for p in text if (match := _SPLIT_NAME.search(names.get(p, "")))}
    has_train_table = any(_TRAIN.search(names[path]) for path in {*data} - {*text})
    # Splits share what comes before their word. night_train.txt and dev_tools.txt do not.
    training = {match["stem"] for match in splits.values() if match["train"]}
    held_out = {match["stem"] for match in splits.values() if not match["train"]}
    json_lines = [path for path in text if path.suffix.lower() in reader.JSON_LINES]
    if (
        (choice.config or choice.split)
        or (data and any(card.parent == folder for card in cards))
        or (data and not text)
        or training & held_out
        or (len(text) > 1 and any(path.stem in _HELD_OUT for path in json_lines))
        or (has_train_table and len(text) <= _MAX_NOTES)
        or (json_lines and holds_examples(json_lines, field, choice.cache))
    ):
        files, left_out = data_sets.in_folder(folder, paths, choice)
        left_out += sorted({*text} - {*data})
        if not choice.split and len({*left_out} & {*text} - {*splits}) > _MAX_NOTES:
            raise ValueError(f"as a data set, it would lose {listed(left_out)}: name its split")
        return files, left_out
    taken = {p for p in paths if p.suffix.lower() in _TAKEN and p.name not in _RUN_LOGS} - {*cards}
    if not taken or (content and not text):
        raise ValueError("it holds no text files, such as *.txt, *.md or *.jsonl")
    return [p for p in paths if p in taken], [p for p in paths if p not in taken]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden, sorted. A model's folder counts as one file."""
    if folder.resolve() in seen:  # links can form a loop
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir() and not (path / "tokenizer_config.json").exists():
            yield from _walk(path, seen)
        else:
            yield path
