"""Asks the `datasets` library which files make up a split, in a folder or on the hub.

It is shown empty files with the data set's names. So a repository is judged by its whole listing
whatever has been downloaded, and needs no network once that listing is cached.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tpnorm.hf.files import require
from tpnorm.hf.hub import downloading
from tpnorm.train.data import reader
from tpnorm.train.data.cache import Cache

_CARDS = ["README.md", ".huggingface.yaml"]  # the files that may list configs
# The files that only tell about a folder's data, or about a run.
DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|requirements)(\.(txt|md|rst))?|"
    r"(checkpoint|state)\.json|metrics\.(previous\.)?jsonl|cache-\w+\.arrow",
    re.IGNORECASE,
)
# With these keys of a config, `datasets` reads only some of the files' rows.
_ROW_FILTERS = {"filters", "skiprows", "nrows", "skipfooter", "comment"}
_HIDDEN = re.compile(r"(^|/)[./]")
_SAVED_TO_DISK = ("state.json", "dataset_info.json")
_SPELLINGS = {".jsonlines": ".jsonl", ".feather": ".arrow", ".text": ".txt"}  # for `datasets`
_SHARD = re.compile(r"(.+[-._])\d{4,}([-_]of[-_])(\d{4,}).*(\.\w+)")  # train-00000-of-00002.csv
# The files to read, and other paths that the user may expect among them, for a warning.
Found = tuple[list[Path], list[Path]]


class Choice(NamedTuple):
    """Which part of a data set the flags ask for."""

    config: str | None = None
    split: str | None = None
    commits: Mapping[str, str] = {}  # by the name on the hub
    cache: Cache = Cache()
    is_held_out: bool = False  # for --eval-data


def is_hub_name(path: Path) -> bool:
    is_file = reader.suffix(path) in reader.DATA | reader.MARKUP or path.parent.exists()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path))) and not is_file


def snapshot(name: str, revision: str | None, timeout: float) -> tuple[Path, list[str]]:
    """Return a folder with a data set's card, named after the commit, and the names of its files.

    If the hub fails, that is the commit at which `revision` was last seen.
    """
    with downloading(name, timeout) as hub:
        where = {"repo_id": name, "repo_type": "dataset"}
        folder = Path(hub.snapshot_download(**where, revision=revision, allow_patterns=_CARDS))
        return folder, [f.path for f in hub.get_cached_repo_tree(**where, revision=folder.name)]


def on_hub(name: str, choice: Choice) -> Found:
    """Download one split."""
    folder, names = snapshot(name, choice.commits.get(name), choice.cache.timeout)
    chosen, left_out = _split(folder, names, choice)
    with downloading(name, choice.cache.timeout) as hub:
        where = {"repo_type": "dataset", "revision": folder.name}
        files = [Path(hub.hf_hub_download(name, file, **where)) for file in chosen]
    return files, [Path(name, file) for file in left_out]


def in_folder(folder: Path, files: list[Path], choice: Choice) -> Found:
    """Return those of a folder's `files` that make up one split."""
    saved = folder / (choice.config or "")
    if saved / "dataset_dict.json" in files or {saved / n for n in _SAVED_TO_DISK} <= {*files}:
        loaded = require("datasets", "data").load_from_disk(str(saved))
        splits = loaded if isinstance(loaded, dict) else {"train": loaded}
        return [Path(file["filename"]) for file in _pick(splits, choice).cache_files], []
    chosen, left_out = _split(folder, [str(file.relative_to(folder)) for file in files], choice)
    return [folder / name for name in chosen], [folder / name for name in left_out]


def _pick(splits: Mapping[str, Any], choice: Choice) -> Any:
    defaults = ["validation", "test"] if choice.is_held_out else ["train"]
    for split in [choice.split] if choice.split else defaults:
        if split in splits:
            return splits[split]
    flag = "--eval-split" if choice.is_held_out else "--data-split"
    raise ValueError(f"it has the splits {list(map(str, splits))}: name one with {flag}")


def _config(folder: Path, name: str | None) -> dict[str, Any]:
    """Return the card's entry for a config. Without any, a config is a subfolder."""
    yaml, metadata = require("yaml", "data"), require("datasets.utils.metadata", "data")
    card, extra = (reader.whole_text(folder / n) if (folder / n).is_file() else "" for n in _CARDS)
    try:
        fields = require("huggingface_hub").DatasetCard(card or "---\n\n---\n").data.to_dict()
        fields |= yaml.safe_load(extra) or {}
        configs = metadata.MetadataConfigs.from_dataset_card_data(fields)
    except (yaml.YAMLError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"the header of its card is not valid: {error}") from None
    if not configs:
        return {} if name in (None, "default") else {"data_dir": name}
    if (config := configs.get(name or configs.get_default_config_name())) is None:
        raise ValueError(f"it has the configs {list(configs)}: name one with --data-config")
    if keys := _ROW_FILTERS & config.keys():
        raise ValueError(f"its card leaves out rows by {min(keys)!r}: save the others to a file")
    return config


def _split(folder: Path, names: list[str], choice: Choice) -> tuple[list[str], list[str]]:
    """Return the `names` in the chosen split, and other data that the user may expect in it."""
    config = _config(folder, choice.config)
    key = [require("datasets").__version__, names, repr(config), choice.split, choice.is_held_out]
    # `datasets` walks all files for each of its many patterns, so one rank asks for all.
    return choice.cache.value(lambda: _resolve(names, config, choice), [], key)


def _resolve(names: list[str], config: dict[str, Any], choice: Choice) -> list[list[str]]:
    data_files = require("datasets.data_files")
    given, subfolder = config.get("data_files"), str(config.get("data_dir") or "")
    if re.search(r"""://|::|['"]/|\.\.[/'"]""", repr([given, subfolder])):  # such as a URL
        raise ValueError("its config names files outside it")
    names = [n for n in names if reader.suffix(Path(n)) in reader.DATA and not _HIDDEN.search(n)]
    names = [name for name in names if not DESCRIPTION.fullmatch(Path(name).name)]
    if not any(name.startswith(subfolder.removeprefix("./")) for name in names):
        raise ValueError(f"{subfolder or 'it'} holds no Parquet, Arrow, JSON, CSV or text files")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).touch()
        base, matched = Path(scratch, subfolder).as_posix(), set()
        splits = data_files.sanitize_patterns(given or data_files.get_data_patterns(base))
        for pattern in (patterns := _pick(splits, choice)):
            try:
                found = data_files.resolve_pattern(pattern, base)
                matched |= {os.path.relpath(path, scratch) for path in found}
            except FileNotFoundError:
                if given:  # `datasets` would go on with the rest
                    raise ValueError(f"its card lists {pattern!r}, but no data matches") from None
    most_common = _format_of(matched)
    chosen = sorted(name for name in matched if _format_of([name]) == most_common)
    check_shards(names, {*chosen} - {*patterns})  # a card may pick some shards by name
    return [chosen, sorted({*(matched if config or choice.split else names)} - {*chosen})]


def _format_of(names: Iterable[str]) -> str:
    """Return the name of the reader that `datasets` picks for these files."""
    suffixes = (reader.suffix(Path(name)) for name in names)
    plain = [f"data{_SPELLINGS.get(suffix, suffix)}" for suffix in suffixes]
    return require("datasets.load", "data").infer_module_for_data_files_list(plain)[0]


def check_shards(names: Iterable[str], chosen: Iterable[str]) -> None:
    """Refuse the part of a split that a stopped download leaves."""
    present = Counter(_SHARD.sub(r"\1*\2\3\4", name) for name in names)
    for shard in filter(None, map(_SHARD.fullmatch, chosen)):
        count, total = present[series := shard.expand(r"\1*\2\3\4")], int(shard[3])
        if count < total:
            raise ValueError(f"it has {count} of the {total} files {series}. Fetch the rest")
