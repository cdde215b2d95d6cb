"""Which files of a data set, in a folder or on the hub, hold one split of one config."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tpnorm.hf.files import require
from tpnorm.train.data import reader
from tpnorm.train.data.records import SPREADSHEETS, TABLES

# Where a data set has several formats, they are usually copies, and the first of these is taken.
_FORMATS = (TABLES, reader.JSON_LINES | {".json"}, SPREADSHEETS, reader.PLAIN_TEXT)
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|config|checkpoint)\.json|cache-\w+\.arrow|"
    r"(readme|licen[cs]e|requirements)\..*|metrics\.(previous\.)?jsonl",
    re.I,
)
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # as `datasets` names them, after their split
_NUMBERED = re.compile(r"(?P<stem>.+[-._])(?P<index>\d{4,})[-_]of[-_](?P<total>\d{4,}).*")
CARD = "README.md"


class Choice(NamedTuple):
    config: str | None = None
    split: str | None = None
    default_splits: Sequence[str] = ("train",)  # in order of preference
    flags: tuple[str, str] = ("--data", "--data-split")  # for messages


class _Split(NamedTuple):
    """Either the files whose names put them in it, or the patterns that the card gives for it."""

    files: Sequence[str] = ()
    patterns: Sequence[str] = ()


def is_hub_name(path: Path) -> bool:
    is_named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) is not None
    is_file = any(reader.suffix(path) in kind for kind in (*_FORMATS, reader.MARKUP))
    return is_named and not is_file and not path.exists() and not path.parent.exists()


def is_named_for_a_split(file: Path) -> bool:
    """As `train.csv`, `test-01.csv` and `train/a.csv` are, and `training_sources.csv` is not."""
    names = {re.sub(r"[-._ ]?\d.*", "", name.lower()) for name in (file.stem, file.parent.name)}
    return any(names & {*words} for words in _SPLIT_WORDS.values())


def _split_of(name: str) -> str | None:
    path = PurePosixPath(name)
    if shard := _SHARD.fullmatch(path.name):  # as data/train_sft-00000-of-00003.parquet
        if shard[1] != "data":
            return shard[1]
        if path.parent.name:  # as `save_to_disk` has it
            return path.parent.name
    # A folder that is named for a split decides. Otherwise the nearest name with such a word does.
    parts = name.lower().split("/")
    choices = [[folder] for folder in reversed(parts[:-1])]
    choices += [re.split(r"[-._ 0-9]+", part) for part in reversed(parts)]
    named = (split for words in choices for split, own in _SPLIT_WORDS.items() if {*own} & {*words})
    return next(named, None)


def _has_format(name: str, suffixes: set[str]) -> bool:
    whole = Path(re.sub(r"\.\d+$", "", name))  # of a part such as train.jsonl.00
    return reader.suffix(whole) in suffixes and not _NOT_DATA.fullmatch(Path(name).name)


def _splits_by_name(names: Sequence[str], folder: str = "") -> dict[str, _Split]:
    splits: dict[str | None, list[str]] = {}
    for kind in _FORMATS:
        for name in names:
            if name.startswith(folder) and _has_format(name, kind):
                splits.setdefault(_split_of(name.removeprefix(folder)), []).append(name)
        if splits:
            break
    if unnamed := splits.pop(None, None):
        splits.setdefault("train", unnamed)
    return {str(split): _Split(files=found) for split, found in splits.items()}


def _splits_by_card(names: Sequence[str], config: dict[str, Any]) -> dict[str, _Split]:
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""

    def split_at(paths: Any) -> _Split:
        listed = [paths] if isinstance(paths, str) else paths
        return _Split(patterns=[posixpath.normpath(glob.escape(folder) + path) for path in listed])

    given = config.get("data_files")
    if given is None:
        return _splits_by_name(names, folder)
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        return {entry["split"]: split_at(entry["path"]) for entry in given}
    return {"train": split_at(given)}


def _card_configs(card: Path | None) -> dict[str, dict[str, Any]]:
    if card is None or not card.is_file():
        return {}
    with reader.opened(card) as stream:
        text = stream.read()
    try:
        fields = require("huggingface_hub").DatasetCard(text, ignore_metadata_errors=True).data
        return {str(config["config_name"]): config for config in fields.get("configs") or ()}
    except (require("yaml").YAMLError, ValueError, TypeError, KeyError) as error:
        raise ValueError(f"the header of {card} does not describe a data set: {error}") from None


def _splits(
    source: str, names: Sequence[str], card: Path | None, config: str | None
) -> dict[str, _Split]:
    configs = _card_configs(card)
    if not configs and config in (None, "default"):
        return _splits_by_name(names)
    if not configs:  # a folder for each is the custom
        configs = {
            name.split("/")[0]: {"data_dir": name.split("/")[0]} for name in names if "/" in name
        }
    if config is None:
        defaults = [
            name for name, own in configs.items() if own.get("default") or name == "default"
        ]
        config = next(iter(defaults or configs)) if defaults or len(configs) == 1 else None
    if config not in configs:
        raise ValueError(f"{source} has the configs {list(configs)}: name one with --data-config")
    return _splits_by_card(names, configs[config])


def _chosen(source: str, names: Sequence[str], card: Path | None, choice: Choice) -> _Split:
    flag, split_flag = choice.flags
    splits = _splits(f"{flag} {source}", sorted(names), card, choice.config)
    if not splits:
        raise ValueError(f"{flag} {source} holds no Parquet, Arrow, JSON, CSV or text files")
    for split in [choice.split] if choice.split else choice.default_splits:
        if split in splits:
            return splits[split]
    raise ValueError(f"{flag} {source} has the splits {list(splits)}: name one with {split_flag}")


def _matching(names: set[str], pattern: str) -> list[str]:
    """As in a shell, `*` stays within a folder, and `**` does not. No wildcard takes the card."""
    if pattern in names:
        return [pattern]
    expression = re.compile(require("fsspec.utils", "data").glob_translate(pattern))
    files = map(PurePosixPath, filter(expression.match, names))
    found = [
        str(file) for file in files if file.name[0] != "." and not _NOT_DATA.fullmatch(file.name)
    ]
    if not found:
        raise ValueError("no file matches it")
    return found


def _files_of(split: _Split, source: str, names: Sequence[str], choice: Choice) -> list[str]:
    files, present = set(split.files), set(names)
    for pattern in split.patterns:
        try:
            files.update(_matching(present, pattern))
        except ValueError as error:
            flag, split_flag = choice.flags
            raise ValueError(
                f"{flag} {source}: its {CARD} lists {pattern!r}, but {error}. Fetch what is "
                f"missing, name the files to read in {flag}, or another split with {split_flag}"
            ) from None
    return sorted(files)


def _is_loop(folder: Path) -> bool:
    return folder.resolve() in {parent.resolve() for parent in folder.parents}


def _names_in(folder: Path) -> list[str]:
    folder, names = folder.resolve(), []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and not _is_loop(Path(parent, name))
        ]
        if "tokenizer_config.json" not in files:  # a model
            names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    return [name for name in names if not Path(name).name.startswith(".")]


def _check_shards(folder: Path, names: Sequence[str], chosen: Sequence[str], flag: str) -> None:
    """A download that was stopped leaves a part of a split, and perhaps a file such as *.part."""

    def series(shard: re.Match[str]) -> tuple[str, str, str]:
        return shard["stem"], shard["total"], PurePosixPath(shard.string).suffix

    present: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for shard in filter(None, map(_NUMBERED.fullmatch, names)):
        present[series(shard)].add(shard["index"])
    for shard in filter(None, map(_NUMBERED.fullmatch, chosen)):
        count, total = len(present[series(shard)]), int(shard["total"])
        if count < total:
            raise ValueError(
                f"{flag} {folder} has {count} of the {total} files {shard['stem']}*. Fetch the "
                f"rest, or name the files to read in {flag}"
            )


def in_folder(folder: Path, choice: Choice) -> list[Path]:
    names = _names_in(folder)
    split = _chosen(str(folder), names, folder / CARD, choice)
    files = _files_of(split, str(folder), names, choice)
    # A card may pick some shards by name.
    _check_shards(folder, names, sorted({*files} - {*split.patterns}), flag=choice.flags[0])
    return [folder / name for name in files]


def passed_over(folder: Path, choice: Choice, chosen: set[Path]) -> list[Path]:
    """The folder's data outside the chosen split, if nothing but the files' names has chosen it."""
    if choice != Choice() or _card_configs(folder / CARD):
        return []
    suffixes = set().union(*_FORMATS, reader.MARKUP)
    files = [
        folder / name
        for name in sorted(_names_in(folder))
        if _has_format(name, suffixes) or not (folder / name).exists()  # a link to what is gone
    ]
    return [file for file in files if file not in chosen]


def on_hub(name: str, choice: Choice) -> list[Path]:
    """Downloads that split alone. The hub's client lets one process fetch each file."""
    hub = require("huggingface_hub")
    try:
        folder = Path(hub.snapshot_download(name, repo_type="dataset", allow_patterns=[CARD]))
        commit = folder.name
        try:
            names = hub.HfApi().list_repo_files(name, repo_type="dataset", revision=commit)
        except (hub.errors.OfflineModeIsEnabled, require("httpx").TransportError):
            return in_folder(folder, choice)
        split = _chosen(name, names, folder / CARD, choice)
        return [
            Path(hub.hf_hub_download(name, file, repo_type="dataset", revision=commit))
            for file in _files_of(split, name, names, choice)
        ]
    except (OSError, require("httpx").HTTPError) as error:
        raise ValueError(
            f"{choice.flags[0]} {name} does not exist, and fetching a data set of that name from "
            f"the hub failed: {error}"
        ) from error
