"""The balancing loss of a model with experts, and the metrics of its routers.

The loss of a batch is no sum over its tokens, so a micro-batch's would make the run depend on how
a step is split. Each sequence therefore has its own, which counts by its share of the targets.
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.loss import IGNORE_INDEX
from tpnorm.models.config import LlamaConfig


def balancing_coefficient(args: Namespace, config: LlamaConfig, is_pretrained: bool) -> float:
    """Return what multiplies the balancing loss. In fine-tuning, the default is transformers'."""
    if not config.sparse_layers():
        if args.router_aux_loss_coef:
            raise ValueError(f"--router-aux-loss-coef needs experts, and {args.model} has none")
        return 0.0
    if args.router_aux_loss_coef is not None:
        return args.router_aux_loss_coef
    return 0.0 if is_pretrained and not config.output_router_logits else config.router_aux_loss_coef


def real_tokens(labels: Tensor) -> Tensor:
    """Return a mask that is false after each row's last target, where samples have padding."""
    return (labels != IGNORE_INDEX).flip(1).cumsum(1).flip(1) > 0


class Balancing:
    """Adds up a step's balancing loss and loads on the device, so that a CUDA graph can too."""

    def __init__(self, config: LlamaConfig, coefficient: float, device: torch.device) -> None:
        assert config.num_experts is not None
        self.coefficient = coefficient
        self._loss = torch.zeros((), device=device)
        shape = len(config.sparse_layers()), config.num_experts
        self._loads = torch.zeros(shape, dtype=torch.int64, device=device)

    def add(self, routing: Any, labels: Tensor, targets: Tensor) -> Tensor | float:
        """Count a micro-batch's routing in a step of `targets`, and return its term of the loss."""
        shares = (labels[:, 1:] != IGNORE_INDEX).sum(1) / targets.clamp(min=1)
        loss = (routing.balancing_loss(per_sequence=True) * shares).sum()
        self._loss += loss.detach()
        self._loads += routing.tokens_per_expert()
        return self.coefficient * loss if self.coefficient else 0.0

    def end_step(self, sum_over_replicas: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Return the step's metrics, and start the next one from zero."""
        loss, loads = sum_over_replicas(self._loss), sum_over_replicas(self._loads)
        largest = (loads.amax(1) / loads.sum(1)).max()
        metrics = {"balancing_loss": loss.item(), "max_expert_share": largest.item()}
        self._loss.zero_()
        self._loads.zero_()
        return metrics
