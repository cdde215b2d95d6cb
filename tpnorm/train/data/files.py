"""Which files `--data` means."""

import logging
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from tpnorm.train.data.reader import JSON_LINES

# A list of what to take, not of what to leave: logs, checkpoints and the token cache appear in
# folders while a run goes on, and must not change its corpus.
_PROSE = {".txt", ".text", ".md", ".markdown", ".rst", ".tex"}
_CODE = {".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".go", ".java", ".js", ".rs", ".ts"}
_RUN_LOGS = ("metrics.jsonl", "metrics.previous.jsonl")
_TAKEN = _PROSE | _CODE | JSON_LINES


def find_files(paths: Sequence[Path] | None) -> list[Path]:
    """The files to read, in order and once each. By default, the standard library's sources."""
    if paths is None:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files: dict[str, Path] = {}
    skipped: list[Path] = []
    for path in map(Path, paths):
        found = list(_walk(path, skipped, set())) if path.is_dir() else [path]
        if not found:
            raise ValueError(
                f"--data {path} holds no text files (such as *.txt, *.md or *.jsonl): "
                "to read files of another extension, name them in --data"
            )
        for file in found:
            if not file.exists():
                raise ValueError(f"--data {file} does not exist")
            if not file.is_file():
                raise ValueError(f"--data {file} is a pipe or a device: save its text to a file")
            files.setdefault(os.path.realpath(file), file)
    skipped = [path for path in skipped if os.path.realpath(path) not in files]
    if skipped and os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).warning(
            "--data: left out %s%s. To read such a path, name it in --data.",
            ", ".join(map(str, skipped[:3])),
            f" and {len(skipped) - 3} more" if len(skipped) > 3 else "",
        )
    return list(files.values())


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
