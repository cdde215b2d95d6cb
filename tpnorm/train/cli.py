"""The command line."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tpnorm.train.loop import Trainer
from tpnorm.train.world import first_error, joined

TIMEOUT_SECONDS = 600


def _ranged(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not low <= value <= high or value == math.inf:
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own message
    return parse


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchrun -m tpnorm.train",
        description="Train a small tensor-parallel Llama on the bytes of a text.",
        allow_abbrev=False,
    )
    add, count = parser.add_argument, _ranged(int, 1)
    add("--tp", type=count, help="tensor-parallel size; other ranks are data-parallel (all ranks)")
    add("--steps", type=count, default=200, help="optimizer steps (%(default)s)")
    add("--batch-size", type=count, default=8, help="sequences a step, in all (%(default)s)")
    add("--seq-len", type=_ranged(int, 2), default=128, help="tokens a sequence (%(default)s)")
    add("--lr", type=_ranged(float, 0), default=2e-3, help="AdamW's learning rate (%(default)s)")
    add("--dropout", type=_ranged(float, 0, 1), default=0.0, help="residual dropout (%(default)s)")
    add(
        "--seed", type=_ranged(int, 0, 2**63 - 1), default=0, help="for weights, data and masks (0)"
    )
    add("--data", type=Path, help="a text file or folder (the Python standard library's sources)")
    add("--out", type=Path, metavar="DIR", help="write DIR/metrics.jsonl")
    add("--device", choices=["cuda", "cpu"], help="(cuda if there is a GPU)")
    add("--dtype", choices=["bfloat16", "float32"], help="to compute in (bfloat16 on GPUs)")
    args = parser.parse_args(argv)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    args.tp = args.tp or ranks
    if ranks % args.tp:
        parser.error(f"--tp {args.tp} does not divide the {ranks} ranks: see --nproc-per-node")
    if args.batch_size % (ranks // args.tp):
        parser.error(
            f"--batch-size {args.batch_size} is not divisible by the {ranks // args.tp} "
            "data-parallel replicas"
        )
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    args.dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    """Train with these arguments, by default the process's own."""
    args = parse_arguments(argv)
    with joined(TIMEOUT_SECONDS, args.device == "cuda") as device:
        problem = None
        try:
            trainer = Trainer(args, device)
        except (ValueError, OSError) as error:
            problem = error
        message = first_error(problem)
        if message is None:
            trainer.run()
    if message is not None:
        raise SystemExit(f"error: {message}")
