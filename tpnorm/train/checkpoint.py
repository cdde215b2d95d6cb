"""Checkpoint folders: each appears whole or not at all, and is verified before it is read."""

import json
import logging
import re
import shlex
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tpnorm.hf.files import sync
from tpnorm.parallel.agreement import Peers
from tpnorm.train.background import Background
from tpnorm.train.files import publish, write_whole
from tpnorm.train.tensors import INDEX, read_tensors, start_writing_tensors, write_tensors
from tpnorm.train.world import RunError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
DEFAULT_KEEP = 2
_PARTIAL = ".partial"  # ends the name of a folder that is being written or removed


@dataclass
class Progress:
    """How far a run is. The learning rate, the next samples and all seeds follow from this."""

    step: int = 0
    samples: int = 0
    updates: int = 0  # the steps that were not skipped, which is AdamW's own count
    skips: int = 0  # how many of the last steps in a row were skipped


class Checkpoints:
    """The checkpoints under `out`. All ranks construct this, and call each method.

    `newest` is the folder to resume from, if there is one, and `manifest` describes it.
    """

    def __init__(self, out: Path, ranks: Peers, *, keep: int | None) -> None:
        self.root = out / "checkpoints"
        self.ranks = ranks
        self.background: Background | None = None  # with it, saves are asynchronous
        self.saved_step: int | None = None  # of the last save that this process has begun
        self.found = ranks.gather(self._folders() if ranks.first else [])[0]
        self.newest = self.found[-1] if self.found else None
        with ranks.agreeing():
            self.manifest = _read_manifest(self.found) if self.found else {}
        self.keep = keep or self.manifest.get("keep")
        # The id tells this run's export from another's. A manifest without one is known by its
        # checksum, and hands that on to the next.
        self.run_id = str(self.manifest.get("run_id", self.manifest.get("crc32", uuid.uuid4())))

    def save(
        self,
        progress: Progress,
        settings: dict[str, Any],
        metrics: str,
        shards: dict[str, Tensor],
        *,
        training_goes_on: bool,
    ) -> None:
        """Write a draft folder, put it on the disk, and only then give it its name.

        If `training_goes_on` and there is a `background`, return as soon as `shards` may change.
        A failure is then raised by `wait`, or by the next call.
        """
        self.wait()
        final = self.root / f"step-{progress.step:08d}"
        draft = final.with_suffix(_PARTIAL)
        manifest = {
            "format_version": FORMAT_VERSION,
            "run_id": self.run_id,
            "progress": asdict(progress),
            "settings": settings,
            "metrics": metrics,
            "keep": self.keep,
        }
        with self._saving(final), self.ranks.agreeing():
            if self.ranks.first:
                self._remove_partial_folders()
                draft.mkdir(parents=True)
        self.saved_step = progress.step
        if (background := self.background) is not None and training_goes_on:
            written = start_writing_tensors(draft, shards, background.buffers, background.group)
            background.submit(partial(self._finish, final, manifest, written, background.ranks))
        else:
            self._finish(final, manifest, partial(write_tensors, draft, shards), self.ranks)

    def prune(self) -> None:
        """Remove all but the newest `keep` checkpoints, once the one being saved is whole."""
        if self.background is not None and self.background.is_busy:
            self.background.submit(partial(self._prune, self.background.ranks))
        else:
            self._prune(self.ranks)

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows that a save has failed in the background."""
        return self.background is not None and self.background.has_failed

    def wait(self) -> None:
        """Return when the last checkpoint is on the disk, or raise why it is not."""
        if self.background is not None:
            self.background.wait()

    def close(self) -> None:
        """End the background. A save can be under way only if the run has failed otherwise."""
        background, self.background = self.background, None
        try:
            if background is not None:
                background.close()
        except (RunError, RuntimeError) as error:
            logging.getLogger(__name__).warning("The last save has failed: %s", error)

    def load(self, shards: dict[str, Tensor]) -> Progress:
        """Verify the newest checkpoint, fill `shards` from it, and return its progress."""
        assert self.newest is not None
        with self.ranks.agreeing():
            _verify_share_of_files(self.found, self.manifest["files"])
        with self.ranks.agreeing():
            try:
                read_tensors(self.newest, shards)
            except OSError as error:
                raise OSError(f"cannot read {self.newest}: {error}") from error
        return Progress(**self.manifest["progress"])

    def _folders(self, suffix: str = "") -> list[Path]:
        """Return the folders named `step-N` and then `suffix`, the oldest first."""
        pattern = re.compile(rf"step-\d+{re.escape(suffix)}")
        found = [path for path in self.root.glob("*") if pattern.fullmatch(path.name)]
        return sorted(found, key=lambda path: int(path.stem.removeprefix("step-")))

    def _remove_partial_folders(self) -> None:
        for folder in self._folders(_PARTIAL):
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def _saving(self, final: Path) -> Iterator[None]:
        """If the block fails, remove the draft, and name the checkpoint in the error."""
        try:
            yield
        except RunError as error:
            if self.ranks.first:
                self._remove_partial_folders()
            raise RunError(f"cannot save {final}: {error}. Earlier ones are kept") from error

    def _finish(
        self, final: Path, manifest: dict[str, Any], write: Callable[[], None], ranks: Peers
    ) -> None:
        """Once `write` has put the tensors on the disk, add the manifest and rename the draft."""
        draft = final.with_suffix(_PARTIAL)
        with self._saving(final):
            with ranks.agreeing():
                write()
                own_files = list(draft.glob(f"__{dist.get_rank()}_*"))
                if ranks.first:
                    own_files.append(draft / INDEX)
                own = {path.name: _size_and_checksum(path) for path in own_files}
            files = {name: file for theirs in ranks.gather(own) for name, file in theirs.items()}
            with ranks.agreeing():
                if ranks.first:
                    sync(self.root.parent)
                    _write_manifest(draft, manifest | {"files": files})
                    publish(draft, final)

    def _prune(self, ranks: Peers) -> None:
        with ranks.agreeing():
            if ranks.first:
                for old in self._folders()[: -(self.keep or DEFAULT_KEEP)]:
                    publish(old, old.with_suffix(_PARTIAL))  # so that none is seen half removed
                self._remove_partial_folders()


def _write_manifest(draft: Path, manifest: dict[str, Any]) -> None:
    for name in manifest["files"]:
        if not (draft / name).exists():
            raise ValueError(f"rank 0 cannot see {name}: all nodes must share --out")
    signed = manifest | {"crc32": _manifest_checksum(manifest)}
    write_whole(draft / MANIFEST, json.dumps(signed, indent=1) + "\n")


def _size_and_checksum(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def _read_manifest(folders: list[Path]) -> dict[str, Any]:
    """Return the verified manifest of the newest of `folders`."""
    try:
        manifest = json.loads((folders[-1] / MANIFEST).read_bytes())
        version = manifest["format_version"]
    except FileNotFoundError:
        raise _damaged(folders, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(folders, f"{MANIFEST} is cut short or is no manifest") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{folders[-1]} has format_version {version}, and this tpnorm reads "
            f"{FORMAT_VERSION}: upgrade tpnorm"
        )
    if manifest.get("crc32") != _manifest_checksum(manifest):
        raise _damaged(folders, f"{MANIFEST} fails its checksum")
    return manifest


def _verify_share_of_files(folders: list[Path], files: dict[str, Any]) -> None:
    """Check the files of the newest of `folders`. The ranks divide the reading between them."""
    for name in sorted(files)[dist.get_rank() :: dist.get_world_size()]:
        path, expected = folders[-1] / name, files[name]
        if not path.is_file():
            raise _damaged(folders, f"{name} is missing")
        if (size := path.stat().st_size) != expected["bytes"]:
            raise _damaged(folders, f"{name} has {size} bytes, not {expected['bytes']}")
        if _size_and_checksum(path) != expected:
            raise _damaged(folders, f"{name} fails its checksum")


def _damaged(folders: list[Path], reason: str) -> ValueError:
    """Return the error for the newest of `folders`, with the command that sets it aside."""
    *older, newest = folders
    move = shlex.join(["mv", str(newest), f"{newest}.damaged"])
    aim = f"fall back to {older[-1].name}" if older else "start over (none is older)"
    return ValueError(
        f"checkpoint {newest} is damaged: {reason}. To {aim}, run `{move}` and then this "
        "command again"
    )
