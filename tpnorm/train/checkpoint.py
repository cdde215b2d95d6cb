"""Checkpoint folders: each appears whole or not at all, and is verified before it is read."""

import json
import re
import shlex
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tpnorm.train.files import publish, sync, write_whole
from tpnorm.train.settings import conflicts
from tpnorm.train.tensors import read_tensors, write_tensors
from tpnorm.train.world import RunError, gathered, together

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
DEFAULT_KEEP = 2


@dataclass
class Progress:
    """With the settings, this fixes the learning rate, the next samples and every random number."""

    step: int = 0
    samples: int = 0
    updates: int = 0  # the steps that were not skipped, which is AdamW's own count
    skips: int = 0  # how many of the last steps in a row were skipped


def _summary(path: Path) -> dict[str, int]:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
        return {"bytes": file.tell(), "crc32": crc}


def _seal(manifest: dict[str, Any]) -> int:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


class Checkpoints:
    """The checkpoints under `out`. All ranks call `save` and `resume`."""

    def __init__(self, out: Path, keep: int | None, settings: dict[str, Any]) -> None:
        self.root, self.keep, self.settings = out / "checkpoints", keep, settings
        self.rank = dist.get_rank()

    def _folders(self, suffix: str = "") -> list[Path]:
        """The oldest first."""
        found = [(re.fullmatch(rf"step-(\d+){suffix}", p.name), p) for p in self.root.glob("*")]
        return [path for _, path in sorted((int(m[1]), path) for m, path in found if m)]

    def _remove_leftovers(self) -> None:
        for folder in self._folders(r"\.partial"):
            shutil.rmtree(folder, ignore_errors=True)

    def save(
        self, progress: Progress, model: nn.Module, optimizer: torch.optim.Optimizer, prune: bool
    ) -> Path:
        final = self.root / f"step-{progress.step:08d}"
        try:
            self._write(final, progress, model, optimizer)
        except RunError as error:
            if self.rank == 0:
                self._remove_leftovers()
            raise RunError(f"cannot save {final}: {error}. Earlier ones are kept") from error
        with together():
            if self.rank == 0 and prune:
                for old in self._folders()[: -(self.keep or DEFAULT_KEEP)]:
                    publish(old, old.with_suffix(".partial"))  # so that none is seen half removed
                self._remove_leftovers()
        return final

    def _write(
        self, final: Path, progress: Progress, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        draft = final.with_suffix(".partial")
        with together():
            if self.rank == 0:
                self._remove_leftovers()
                draft.mkdir(parents=True)
                sync(self.root.parent)
        with together():
            write_tensors(draft, model, optimizer)
            own = [*draft.glob(f"__{self.rank}_*")]
            own += [draft / ".metadata"] if self.rank == 0 else []
            for path in own:
                sync(path)
            summaries = {path.name: _summary(path) for path in own}
        files = {name: found for part in gathered(summaries) for name, found in part.items()}
        with together():
            if self.rank == 0:
                if unseen := [name for name in files if not (draft / name).exists()]:
                    raise ValueError(f"rank 0 cannot see {unseen[0]}: all nodes must share --out")
                manifest = {"format_version": FORMAT_VERSION, "progress": asdict(progress)}
                manifest.update(settings=self.settings, files=files, keep=self.keep)
                manifest["crc32"] = _seal(manifest)
                write_whole(draft / MANIFEST, json.dumps(manifest, indent=1) + "\n")
                publish(draft, final)

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Progress | None:
        """Load the newest checkpoint, if there is one. A refusal changes nothing on disk."""
        folders = gathered(self._folders() if self.rank == 0 else [])[0]
        if not folders:
            return None
        folder = folders[-1]
        with together():
            manifest = self._manifest(folders)
            if found := conflicts(manifest["settings"], self.settings):
                raise ValueError(
                    f"cannot resume from {folder}: {'; '.join(found)}. "
                    "Use the run's own settings, or another --out for a new run"
                )
            files = sorted(manifest["files"].items())
            for name, want in files[self.rank :: dist.get_world_size()]:
                if not (folder / name).is_file():
                    raise _damaged(folders, f"{name} is missing")
                if (size := (folder / name).stat().st_size) != want["bytes"]:
                    raise _damaged(folders, f"{name} has {size} bytes, not {want['bytes']}")
                if _summary(folder / name) != want:
                    raise _damaged(folders, f"{name} fails its checksum")
        with together():
            try:
                read_tensors(folder, model, optimizer)
            except OSError as error:
                raise OSError(f"cannot read {folder}: {error}") from error
        self.keep = self.keep or manifest["keep"]
        progress = Progress(**manifest["progress"])
        for state in optimizer.state.values():
            state["step"].fill_(progress.updates)
        return progress

    def _manifest(self, folders: list[Path]) -> dict[str, Any]:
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
        if manifest.get("crc32") != _seal(manifest):
            raise _damaged(folders, f"{MANIFEST} fails its checksum")
        return manifest


def _damaged(folders: list[Path], reason: str) -> ValueError:
    folder = folders[-1]
    move = shlex.join(["mv", str(folder), f"{folder}.damaged"])
    aim = f"fall back to {folders[-2].name}" if folders[:-1] else "start over (none is older)"
    return ValueError(
        f"checkpoint {folder} is damaged: {reason}. To {aim}, run `{move}` and then this "
        "command again"
    )
