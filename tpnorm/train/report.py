"""What the first rank shows and writes."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tpnorm.hf.files import require, sync, writing
from tpnorm.train.files import write_whole
from tpnorm.train.world import RankError


def _finite(line: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in line.items() if value is not None and math.isfinite(value)}


def as_json(line: dict[str, Any]) -> str:
    """Return a step's metrics as a line of `metrics.jsonl`. JSON has no NaN, so that is null."""
    return json.dumps(dict.fromkeys(line) | _finite(line))


def _rewind(path: Path, step: int, last_line: str | None) -> None:
    """Drop the lines after `step`, which will be run again, and any that a kill has torn.

    `last_line` is that of `step`. The file lacks it if the run ended right after its checkpoint.
    """
    lines = {step: last_line} if last_line else {}
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
        with suppress(ValueError, KeyError, TypeError):
            if (number := json.loads(line)["step"]) <= step:
                lines[number] = line
    write_whole(path, "".join(lines[number] + "\n" for number in sorted(lines)))


def _open_tensorboard(folder: Path, step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError("--tensorboard needs `pip install tensorboard`") from error
    with writing(folder):
        return SummaryWriter(folder, purge_step=step + 1)


def _open_wandb(args: Namespace, steps_done: int) -> Any:
    """Return a W&B run. A resumed run goes on under the id that it has left in `--out`."""
    wandb, id_file = require("wandb", "wandb"), args.out and args.out / "wandb-id"
    earlier = id_file.read_text() if id_file and steps_done and id_file.exists() else None
    config = json.loads(json.dumps(vars(args), default=str))
    try:
        run = wandb.init(
            project=args.wandb, dir=args.out, config=config, id=earlier, resume="allow"
        )
    except wandb.Error as error:
        raise OSError(f"--wandb: {error}. Log in, or set WANDB_MODE=offline") from error
    run.define_metric("*", step_metric="step")  # W&B's own count cannot go back to a checkpoint's
    if id_file:
        write_whole(id_file, run.id)
    return run


@contextmanager
def _writing_metrics(path: Path) -> Iterator[None]:
    try:
        with writing(path):
            yield
    except OSError as error:
        raise RankError(f"cannot write the metrics: {error}") from error


class Reporter:
    """Shows the progress, and writes a line a step to `metrics.jsonl`. Silent unless `active`."""

    def __init__(
        self, args: Namespace, *, active: bool, steps_done: int, last_line: str | None
    ) -> None:
        self.active = active
        self.steps_at_start = steps_done
        self.steps = args.steps
        self.bar: tqdm | None = None
        self.board: Any = None
        self.metrics: Path | None = None
        self.lines_every = None if sys.stderr.isatty() else args.log_every
        self.wandb = _open_wandb(args, steps_done) if active and args.wandb else None
        if not active or args.out is None:
            return

        if args.tensorboard:
            self.board_folder = args.out / "tensorboard"
            self.board = _open_tensorboard(self.board_folder, steps_done)
        self.metrics = metrics = args.out / "metrics.jsonl"
        if metrics.exists() and steps_done:
            _rewind(metrics, steps_done, last_line)
        elif metrics.exists() and metrics.stat().st_size:
            metrics.replace(metrics.with_name("metrics.previous.jsonl"))
        metrics.touch()

    def say(self, message: str) -> None:
        if self.active:
            # A closed terminal, or a `tee` that Ctrl-C has ended, must not end the run unsaved.
            with suppress(OSError), tqdm.external_write_mode():
                print(message, flush=True)

    def show_evaluation(self, line: dict[str, Any]) -> None:
        if "eval_loss" in line:
            self.say(f"step {line['step']}: eval loss {line['eval_loss']:.4f}")

    def record(self, line: dict[str, Any]) -> None:
        """Write and show one step's metrics."""
        if self.active:
            self._write(line)
            self._show(line)

    def flush(self) -> None:
        """Put every line so far on the disk."""
        if self.metrics is not None:
            with _writing_metrics(self.metrics):
                sync(self.metrics)
        if self.board is not None:
            with _writing_metrics(self.board_folder):
                self.board.flush()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.wandb is not None:
            self.wandb.finish()
        if self.board is not None:
            with _writing_metrics(self.board_folder):
                self.board.close()

    def _write(self, line: dict[str, Any]) -> None:
        finite = _finite(line)
        if self.metrics is not None:
            with _writing_metrics(self.metrics), self.metrics.open("a") as file:
                file.write(as_json(line) + "\n")
        if self.wandb is not None:
            self.wandb.log(finite)
        if self.board is not None:
            with _writing_metrics(self.board_folder):
                for key in finite.keys() - {"step"}:
                    self.board.add_scalar(key, finite[key], line["step"])

    def _show(self, line: dict[str, Any]) -> None:
        if line["skipped"]:
            self.say(f"step {line['step']}: skipped, because the gradient is not finite")
        self.show_evaluation(line)
        mfu = "n/a" if line["mfu"] is None else f"{line['mfu']:.1%}"
        summary = (
            f"loss {line['loss']:.3f}, {line['tokens_per_second']:,.0f} tokens/s, MFU {mfu}, "
            f"{line['peak_memory_bytes'] / 2**30:.2f} GiB"
        )
        if "balancing_loss" in line:
            summary += f", balancing {line['balancing_loss']:.3f}"
            summary += f", busiest expert {line['max_expert_share']:.1%}"
        if self.lines_every is not None:
            step = line["step"]
            if step % self.lines_every == 0 or step in (self.steps_at_start + 1, self.steps):
                self.say(f"step {step}/{self.steps}: {summary}")
            return
        if self.bar is None:
            self.bar = tqdm(
                initial=self.steps_at_start, total=self.steps, unit="step", mininterval=0.5
            )
        self.bar.set_postfix_str(summary, refresh=False)
        self.bar.update()
