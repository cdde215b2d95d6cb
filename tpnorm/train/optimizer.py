"""The optimizer, and its schedule."""

import math
from argparse import Namespace

import torch
from torch import nn

from tpnorm.optim.muon import Muon

# The share of the way from --min-lr to --lr that is left, by the share of the decay that is done.
DECAY_SHAPES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "sqrt": lambda done: 1 - math.sqrt(done),
}


def build_optimizer(model: nn.Module, args: Namespace) -> torch.optim.Optimizer:
    """Return `--optimizer`, with weight decay on the matrices only, and its state allocated."""
    optimizer: torch.optim.Optimizer
    betas = tuple(args.adam_betas)
    if args.optimizer == "muon":
        optimizer = Muon(model, args.lr, weight_decay=args.weight_decay, betas=betas)
    else:
        trained = [p for p in model.parameters() if p.requires_grad]
        matrices = [p for p in trained if p.dim() > 1]
        vectors = [p for p in trained if p.dim() == 1]
        groups = [{"params": matrices, "weight_decay": args.weight_decay}, {"params": vectors}]
        optimizer = torch.optim.AdamW(groups, args.lr, betas=betas, weight_decay=0.0, fused=True)
    for group in optimizer.param_groups:  # now, so that a checkpoint can be saved or loaded at once
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            if group.get("use_muon"):
                state["momentum_buffer"] = torch.zeros_like(parameter)
            else:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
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
