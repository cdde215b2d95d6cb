"""The trainer's flags, and the checks that need no other rank."""

import argparse
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from tpnorm.train import lora_from
from tpnorm.train.data import reader
from tpnorm.train.data.token_files import RAW_DTYPES
from tpnorm.train.optimizer import DECAY_SHAPES
from tpnorm.train.presets import PRESETS
from tpnorm.train.world import choose_device

# Limits far above real use, so that a slip of the keyboard is refused before it fills the memory.
MAX_SEQ_LEN = 2**24
MAX_BATCH_SIZE = 2**20
MAX_TOKENS_A_STEP = 2**30
MAX_COUNT = 10**12  # of steps, and of anything else
_STATE_IN_EXPORT = "training-state"  # the folder in --export that serves as --out by default
_NEEDED_BY = {  # each flag, and those that mean nothing without it
    "out": ("save_every", "keep_checkpoints", "tensorboard", "profile"),
    "decay_steps": ("decay_start", "decay_shape"),
    "fp8": ("fp8_gate_up",),
    "lora_rank": ("lora_alpha", "lora_targets", "export_merged"),
    "export": ("export_dtype", "export_merged"),
    "data": ("data_config", "data_split", "data_weights"),
    "eval_data": ("eval_split",),
}
# Group 1 is a quotation or an escape, to be kept. The other matches are comments and continued
# lines, to be dropped. shlex alone would start a comment in the middle of a word.
_QUOTE_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\.)|(?<!\S)#.*|\\\n""")


def _ranged(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not value >= low:  # NaN too
            raise argparse.ArgumentTypeError(f"must be at least {low}, got {text}")
        if value > high or value == math.inf:
            bound = "finite" if high == math.inf else f"from {low} to {high:,}"
            raise argparse.ArgumentTypeError(f"must be {bound}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its own message
    return parse


def _weight(text: str) -> Fraction:
    """Parse a weight exactly, so that 0.7 and 0.3 blend as 7 and 3 do."""
    with suppress(ValueError, ZeroDivisionError):
        if all(1e-30 <= float(part) <= 1e30 for part in text.split("/")):
            return Fraction(text)
    raise argparse.ArgumentTypeError(f"must be a positive number, such as 3 or 0.25, got {text}")


def _path(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would read as the working folder
        raise argparse.ArgumentTypeError("must not be empty")
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun -m tpnorm.train",
        description="Train or fine-tune a tensor-parallel Llama. The same command again resumes.",
        allow_abbrev=False,
    )
    count = _ranged(int, 1, MAX_COUNT)
    natural = _ranged(int, 0, MAX_COUNT)
    sequences = _ranged(int, 1, MAX_BATCH_SIZE)
    amount = _ranged(float, 0)
    share = _ranged(float, 0, 1)
    metavars = {_path: "DIR", count: "N", natural: "N", sequences: "N", amount: "X", share: "X"}
    metavars[_weight] = "X"

    def add(flag: str, kind: Any, default: Any, text: str, **options: Any) -> None:
        text += "" if default is None else " (%(default)s)"
        metavar = metavars.get(kind)
        group.add_argument(flag, type=kind, default=default, help=text, metavar=metavar, **options)

    def switch(flag: str, text: str) -> None:
        group.add_argument(flag, action="store_true", help=text)

    def add_paths(flag: str, text: str) -> None:
        group.add_argument(flag, type=_path, nargs="+", action="extend", metavar="PATH", help=text)

    parser.add_argument("--flags", metavar="FILE", help="read flags from a file; later ones win")
    group: Any = parser.add_argument_group("model")
    add("--model", str, "small", f"{', '.join(PRESETS)}, a Hugging Face name or a folder")
    add("--tokenizer", str, None, "a name, a folder or 'bytes' (the model's own; presets: bytes)")
    switch("--random-weights", "pretrain: take only the config of --model, which may be its file")
    add("--dropout", share, 0.0, "residual dropout")
    add("--export", _path, None, "at the end, write a folder that transformers loads")
    dtypes = ["bfloat16", "float16", "float32"]
    add("--export-dtype", str, None, "of the export (float32; merged: --dtype)", choices=dtypes)

    group = parser.add_argument_group("LoRA")
    add("--lora-rank", _ranged(int, 1, 2**14), None, "train a low-rank adapter, and export that")
    add("--lora-alpha", _ranged(float, 1e-30), None, "its scale is this over the rank (2 x rank)")
    add("--lora-targets", str, None, "such as q_proj v_proj (all-linear)", nargs="+")
    add("--lora-from", _path, None, "go on from this exported adapter, and by default its base")
    switch("--export-merged", "export the whole model with the adapter merged into it")

    group = parser.add_argument_group("data")
    add_paths("--data", "files, folders or a data set on the hub (random weights: Python's own)")
    weights = {"nargs": "+", "action": "extend"}
    add("--data-weights", _weight, None, "each path's share of the samples (by size)", **weights)
    add("--data-dtype", str, None, "of token files that have no header", choices=RAW_DTYPES)
    add("--data-config", str, None, "which config of a data set (its default)")
    add("--data-split", str, None, "which split of a data set (train)")
    add("--data-revision", str, None, "which branch, tag or commit of a data set on the hub (main)")
    add("--data-field", str, "text", "the field of a record that has plain text")
    add("--chat-template", str, None, "a Jinja file, or a model that has it (the tokenizer's own)")
    switch("--train-on-all-tokens", "count the prompts of examples in the loss too")
    switch("--allow-dropping", "train although some examples, or parts of them, cannot be kept")
    add("--preview", sequences, None, "show the first N (2) samples and exit", nargs="?", const=2)
    add("--data-cache", _path, None, "the folder for tokenised data (~/.cache/tpnorm)")
    switch("--accept-new-tokens", "resume although --data now gives other tokens")
    add("--seq-len", _ranged(int, 2, MAX_SEQ_LEN), 128, "tokens a sequence")
    add("--eval-fraction", share, 0.01, "the share of the data that is held out")
    add_paths("--eval-data", "held-out data, in place of a share of --data")
    add("--eval-split", str, None, "which split of --eval-data (validation, or else test)")
    add("--eval-every", count, None, "steps between evaluations (only at the end)")
    add("--eval-batches", count, 8, "the most batches of one evaluation")

    group = parser.add_argument_group("optimisation")
    add("--steps", count, 200, "the step to stop at")
    add("--epochs", _ranged(float, 1e-9, 10**6), None, "stop after so many passes, not at --steps")
    add("--batch-size", sequences, 8, "sequences a step, over all replicas")
    add("--micro-batch-size", count, None, "sequences a replica runs at once (its whole share)")
    add("--optimizer", str, "adamw", "for the layers' matrices", choices=["adamw", "muon"])
    add("--lr", amount, None, "peak rate (small: 2e-3; others: 3e-4; tuning: 2e-5; LoRA: 2e-4)")
    add("--warmup-steps", natural, 10, "the step at which the rate reaches --lr")
    add("--decay-start", count, None, "the step up to which the rate is stable (--warmup-steps)")
    add("--decay-steps", count, None, "the step at which the rate reaches --min-lr (no decay)")
    add("--decay-shape", str, None, "of the decay (cosine)", choices=list(DECAY_SHAPES))
    add("--min-lr", amount, None, "the rate after the decay (a tenth of --lr)")
    add("--weight-decay", amount, 0.0, "decoupled, on matrices")
    add("--adam-betas", share, [0.9, 0.95], "AdamW's, each below 1", nargs=2)
    add("--z-loss", amount, 0.0, "train on this times logsumexp(logits) squared too")
    add("--router-aux-loss-coef", amount, None, "of the experts' balancing loss (the config's)")
    add("--max-grad-norm", amount, 1.0, "clip gradients to this norm; 0 does not clip")
    add("--seed", _ranged(int, 0, 2**63 - 1), 0, "for weights, data order and masks")

    group = parser.add_argument_group("execution")
    add("--tp", count, None, "tensor-parallel size; other ranks are data-parallel (ranks / --cp)")
    add("--cp", count, 1, "context-parallel size: how many such groups split each sequence")
    add("--device", str, None, "(cuda if there is a GPU)", choices=["cuda", "cpu"])
    add("--dtype", str, None, "to compute in (bfloat16 on GPUs)", choices=["bfloat16", "float32"])
    switch("--fp8", "run the layers' matmuls in FP8")
    switch("--fp8-gate-up", "with --fp8, save gate and up in 8 bits")
    switch("--interleave", "communicate under the other half-batch's matmuls")
    switch("--activation-checkpointing", "recompute layers in backward")
    switch("--offload-activations", "the same, and keep each layer's input in host memory")
    switch("--compile", "torch.compile each layer")
    switch("--no-cuda-graphs", "launch every kernel from the host")
    switch(
        "--no-working-copy",
        "save memory: cast and gather weights, and reduce gradients, in every micro-batch",
    )
    add("--timeout", _ranged(int, 1, 10**6), 600, "seconds a rank waits for the others")

    group = parser.add_argument_group("output")
    add("--out", _path, None, f"for metrics and checkpoints ({_STATE_IN_EXPORT} in --export)")
    add("--save-every", count, None, "steps between checkpoints (only at the end or a stop)")
    add("--keep-checkpoints", count, None, "how many of the newest to keep (as before, or 2)")
    switch("--no-async-save", "stop the training while a checkpoint is written")
    add("--profile", count, None, "trace from the first of two steps to the second", nargs=2)
    switch("--tensorboard", "also log to TensorBoard")
    add("--wandb", str, None, "also log to this project of W&B", nargs="?", const="tpnorm")
    add("--log-every", count, 10, "steps between lines, where the output is no terminal")
    add("--peak-tflops", _ranged(float, 1e-6), None, "of one device, for MFU (known GPUs' own)")
    return parser


def _fill_defaults(args: argparse.Namespace, ranks: int) -> None:
    args.tp = args.tp or max(ranks // args.cp, 1)
    if args.out is None and args.export is not None:
        args.out = args.export / _STATE_IN_EXPORT
    args.dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    args.random_weights |= args.model.endswith(".json") and Path(args.model).expanduser().is_file()
    if args.lora_rank is not None:
        args.lora_alpha = args.lora_alpha or 2.0 * args.lora_rank
        listed = ",".join(args.lora_targets or ["all-linear"]).split(",")
        args.lora_targets = sorted(set(filter(None, listed)))
    args.activation_checkpointing |= args.offload_activations
    if args.lr is None and args.lora_rank is not None:
        args.lr = 2e-4
    elif args.lr is None and (args.model in PRESETS or args.random_weights):
        args.lr = 2e-3 if args.model in ("small", "small-moe") else 3e-4
    elif args.lr is None:
        args.lr = 2e-5  # for fine-tuning
    if args.min_lr is None and args.decay_steps is not None:
        args.min_lr = args.lr / 10
    # One spelling for each recipe, so that a resumed run can compare them.
    if args.decay_steps is not None and args.decay_shape == "cosine":
        args.decay_shape = None
    if args.decay_steps is not None and args.decay_start == args.warmup_steps:
        args.decay_start = None
    if args.data_weights is not None:
        total = sum(args.data_weights)
        args.data_weights = [weight / total for weight in args.data_weights]


def _with_flag_files(parser: argparse.ArgumentParser, argv: Sequence[str]) -> list[str]:
    """Return `argv`, with the words of each `--flags` file in its place."""
    words, expanded = iter(argv), []
    for word in words:
        flag, _, name = word.partition("=")
        if flag != "--flags":
            expanded.append(word)
            continue
        path = Path(name or next(words, "")).expanduser()
        try:
            text = reader.whole_text(path)
            text = _QUOTE_OR_COMMENT.sub(lambda match: match[1] or " ", text)
            expandable = _QUOTE_OR_COMMENT.sub(lambda m: m[0] if m[0][0] == '"' else "", text)
            if found := re.search(r"[$`]\S*", expandable):
                raise ValueError(f"no shell expands {found[0]} here: use the command line for it")
            expanded += shlex.split(text)
        except (OSError, ValueError) as error:
            parser.error(f"--flags {path}: {error}")
    return expanded


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Return the flags in `argv` with their defaults, or exit with a message if they conflict."""
    parser = _parser()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    words = _with_flag_files(parser, sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(words)
    if args.flags is not None:
        parser.error("a file of --flags cannot name another")
    given = {word.partition("=")[0] for word in words}
    if args.epochs is not None and "--steps" in given:
        parser.error("give --steps or --epochs, not both")
    if args.lora_from is not None:
        try:
            lora_from.fill_flags(args, model_is_given="--model" in given)
        except (OSError, ValueError, TypeError, ImportError) as error:
            parser.error(f"--lora-from {args.lora_from}: {error}")
    try:
        args.device = choose_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    _fill_defaults(args, ranks)
    replicas, left_over = divmod(ranks, args.tp * args.cp)
    if left_over:
        sizes = f"--tp {args.tp}" + f" times --cp {args.cp}" * (args.cp > 1)
        parser.error(f"{sizes} does not divide the {ranks} ranks: see --nproc-per-node")
    if args.batch_size % replicas:
        parser.error(
            f"--batch-size {args.batch_size} is not divisible by the {replicas} "
            "data-parallel replicas"
        )
    if args.batch_size * args.seq_len > MAX_TOKENS_A_STEP:
        parser.error(
            f"--batch-size {args.batch_size} times --seq-len {args.seq_len} is more than the "
            f"{MAX_TOKENS_A_STEP:,} tokens that a step may have"
        )
    if args.decay_steps is None:
        if args.min_lr is not None:
            parser.error("--min-lr needs --decay-steps")
    elif args.decay_steps <= args.warmup_steps:
        parser.error(
            f"--decay-steps {args.decay_steps} must be more than --warmup-steps {args.warmup_steps}"
        )
    elif args.min_lr > args.lr:
        parser.error(f"--min-lr {args.min_lr} is more than --lr {args.lr}")
    elif args.decay_start and not args.warmup_steps <= args.decay_start < args.decay_steps:
        parser.error(
            f"--decay-start {args.decay_start} must lie between --warmup-steps "
            f"{args.warmup_steps} and --decay-steps {args.decay_steps}, the step at which it ends"
        )
    if max(args.adam_betas) == 1:
        parser.error("--adam-betas must be below 1")
    if args.profile and args.profile[0] > args.profile[1]:
        parser.error("--profile takes the first step to trace, and then the last")
    for needed, names in _NEEDED_BY.items():
        for name in names:
            if getattr(args, name) and not getattr(args, needed):
                parser.error(f"--{name} needs --{needed}".replace("_", "-"))
    has_no_base = args.model in PRESETS or args.random_weights
    if args.lora_rank and args.export and not args.export_merged and has_no_base:
        parser.error("an adapter is of no use without its random base: add --export-merged")
    if args.optimizer == "muon" and args.lora_rank is not None:
        parser.error("--optimizer muon trains the layers' matrices, which LoRA freezes: use adamw")
    if args.interleave and args.compile:
        parser.error("--interleave does not work with --compile, which orders collectives itself")
    return args
