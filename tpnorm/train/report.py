"""What the first rank shows and writes."""

import json
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tpnorm.train.files import sync, write_whole


def _rewind(path: Path, step: int) -> None:
    """Drop the lines after `step`, which will be run again, and any that a kill has torn."""
    kept = []
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
        try:
            if json.loads(line)["step"] <= step:
                kept.append(line + "\n")
        except (ValueError, KeyError, TypeError):
            continue
    write_whole(path, "".join(kept))


def _tensorboard(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError("--tensorboard needs `pip install tensorboard`") from error
    return SummaryWriter(folder, purge_step=step + 1)


class Reporter:
    """A progress bar, and one line a step in `metrics.jsonl`. Silent unless `active`."""

    def __init__(self, active: bool, args: Namespace, step: int) -> None:
        """`step` is the last one that is done."""
        self.active, self.first, self.steps = active, step, args.steps
        self.bar: tqdm | None = None
        self.board = None
        self.path = args.out / "metrics.jsonl" if active and args.out is not None else None
        if self.path is None:
            return
        if args.tensorboard:
            self.board = _tensorboard(args.out / "tensorboard", step)
        if self.path.exists() and step:
            _rewind(self.path, step)
        elif self.path.exists() and self.path.stat().st_size:
            self.path.replace(self.path.with_name("metrics.previous.jsonl"))
        self.path.touch()

    def say(self, message: str) -> None:
        if self.active:
            with tqdm.external_write_mode():
                print(message, flush=True)

    def record(self, line: dict[str, Any]) -> None:
        if not self.active:
            return
        valid = {key: v for key, v in line.items() if v is not None and math.isfinite(v)}
        if self.path is not None:
            with self.path.open("a") as file:
                file.write(json.dumps({key: valid.get(key) for key in line}) + "\n")
        if self.board is not None:
            for key in valid.keys() - {"step"}:
                self.board.add_scalar(key, valid[key], line["step"])
        if line["skipped"]:
            self.say(f"step {line['step']}: skipped, because the gradient is not finite")
        if "eval_loss" in line:
            self.say(f"step {line['step']}: eval loss {line['eval_loss']:.4f}")
        if self.bar is None:
            self.bar = tqdm(initial=self.first, total=self.steps, unit="step", mininterval=0.5)
        mfu = "n/a" if line["mfu"] is None else f"{line['mfu']:.1%}"
        self.bar.set_postfix_str(
            f"loss {line['loss']:.3f}, {line['tokens_per_second']:,.0f} tokens/s, MFU {mfu}, "
            f"{line['peak_memory_bytes'] / 2**30:.2f} GiB",
            refresh=False,
        )
        self.bar.update()

    def flush(self) -> None:
        """Before a checkpoint, whose steps are never run again."""
        if self.path is not None:
            sync(self.path)
        if self.board is not None:
            self.board.flush()

    def close(self) -> None:
        for part in (self.bar, self.board):
            if part is not None:
                part.close()
