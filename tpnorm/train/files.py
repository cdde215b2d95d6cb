"""Writes that survive a crash of the machine."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, final: Path) -> None:
    """Rename a file or folder, so that `final` is never seen half written."""
    sync(draft)
    draft.replace(final)
    sync(final.parent)


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".partial")
    draft.write_text(text, encoding="utf-8")
    publish(draft, path)
