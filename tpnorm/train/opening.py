"""The lines that a run prints at its start."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from tpnorm.ops.backend import uses_triton
from tpnorm.train import lora_from
from tpnorm.train.data.blend import Blend
from tpnorm.train.data.files import listed

if TYPE_CHECKING:
    from tpnorm.train.loop import Trainer


def opening_lines(trainer: "Trainer") -> str:
    """Return what the run has found and chosen, and what may surprise its user."""
    device, args = trainer.device, trainer.args
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    kernels = "Triton" if uses_triton(torch.empty(0, device=device)) else "PyTorch"
    dtype = f"{args.dtype} with FP8 matmuls" if args.fp8 else args.dtype
    lines = [
        f"device: {name}, backend: {dist.get_backend()}, dtype: {dtype}, "
        f"kernels: {kernels}, tp: {args.tp}, cp: {args.cp}, dp: {trainer.dp_size}",
        f"model: {args.model}, samples of {args.seq_len} tokens: "
        f"{trainer.corpus.train_samples:,} to train on, {trainer.corpus.eval_samples:,} held out",
        str(trainer.speedups),
    ]
    for flag, samples in (("--data", trainer.corpus), ("--eval-data", trainer.corpus.held_out)):
        if samples is not None and (said := samples.describe()):
            lines.append(f"{flag}: {said}")
    if isinstance(trainer.corpus, Blend):
        lines.append(trainer.corpus.describe_epochs(args.steps * args.batch_size))
    if trainer.balancing is not None:
        config, coefficient = trainer.source.config, args.router_aux_loss_coef
        balancing = "no balancing loss (see --router-aux-loss-coef)"
        balancing = f"balancing loss times {coefficient}" if coefficient else balancing
        lines.append(f"experts: {config.num_experts_per_tok} of {config.num_experts}, {balancing}")
        if args.fp8:
            lines.append("--fp8 is for attention and dense MLPs: the experts stay in 16 bits.")
    if args.lora_from is not None:
        lines.append(lora_from.describe(args.lora_from))
    if trainer.device_count < dist.get_world_size():
        lines.append("Ranks share a GPU: results hold, but speed says nothing of a real run.")
    if args.fp8 and device.type != "cuda":
        lines.append("A CPU emulates FP8: it rounds as a GPU does, and gains no speed.")
    if args.interleave and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        lines.append("CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams into one queue: unset it.")
    if args.interleave and args.tp == 1:
        lines.append("--interleave changes nothing at --tp 1, where nothing is sent.")
    if args.seq_len > (trained := trainer.source.config.max_position_embeddings):
        lines.append(f"--seq-len is past the model's max_position_embeddings={trained}.")
    if args.epochs is not None and args.steps <= args.warmup_steps:
        lines.append(
            f"The run ends at step {args.steps}, within --warmup-steps {args.warmup_steps}, so "
            "it will learn little. Lower --batch-size or --seq-len, or raise --epochs."
        )
    if args.profile and (args.profile[0] > args.steps or args.profile[1] <= trainer.progress.step):
        lines.append("--profile names no step that is still to run, so there will be no trace.")
    if trainer.checkpoints is None:
        lines.append("This run keeps no weights: add --out or --export.")
    else:
        lines.append(f"checkpoints: {trainer.checkpoints.root}")
        if args.save_every is not None:
            reason = trainer.without_async_saves
            lines.append(f"asynchronous saving: {'on' if reason is None else f'off ({reason})'}")
    if trainer.progress.step:
        lines.append(f"resuming after step {trainer.progress.step} of {args.steps}")
    if modified := _modified_since_the_checkpoint(trainer):
        lines.append(
            f"Warning: {listed(modified)} was written after the checkpoint. The size and a "
            "sample of the tokens are as before, but the rest is too large to compare."
        )
    return "\n".join(lines)


def _modified_since_the_checkpoint(trainer: "Trainer") -> list[Path]:
    """Return the token files that may have changed where their fingerprint does not look."""
    if trainer.checkpoints is None or trainer.checkpoints.newest is None:
        return []
    saved_at = trainer.checkpoints.newest.stat().st_mtime
    return [file for file in trainer.corpus.partly_hashed if file.stat().st_mtime > saved_at]
