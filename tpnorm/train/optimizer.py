"""AdamW, and its schedule."""

import math
from argparse import Namespace

import torch
from torch import nn

# The share of the way from --min-lr to --lr that is left, by the share of the decay that is done.
DECAY_SHAPES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


def build_optimizer(model: nn.Module, args: Namespace) -> torch.optim.AdamW:
    """Return AdamW with weight decay on the matrices only, and its state already allocated."""
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if p.dim() > 1]
    vectors = [p for p in trained if p.dim() == 1]
    groups = [{"params": matrices, "weight_decay": args.weight_decay}, {"params": vectors}]
    betas = tuple(args.adam_betas)
    optimizer = torch.optim.AdamW(groups, args.lr, betas=betas, weight_decay=0.0, fused=True)
    for parameter in trained:  # now, so that a checkpoint can be saved or loaded at once
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def learning_rate(args: Namespace, step: int) -> float:
    """Return the rate of `step`: a linear warm-up, a stable stretch, and then a decay.

    It does not depend on `--steps`, so a run that is extended equals a longer one.
    """
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    if args.decay_steps is None or step <= (start := args.decay_start or args.warmup_steps):
        return args.lr
    done = min(1.0, (step - start) / (args.decay_steps - start))
    return args.min_lr + (args.lr - args.min_lr) * DECAY_SHAPES[args.decay_shape or "cosine"](done)
