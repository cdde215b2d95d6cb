"""Weight gradients that go straight into a float32 `main_grad`, by Megatron's convention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tpnorm.ops.backend import compute_dtype
from tpnorm.ops.products import add_product_
from tpnorm.parallel.parameters import as_gradient, describe, unwrap


def check_main_grad(module: nn.Module, weight: Tensor) -> None:
    if torch.compiler.is_compiling():
        raise RuntimeError("main_grad=True cannot be compiled: it writes outside the graph")
    under_ddp = DistributedDataParallel._get_active_ddp_module() is not None
    if under_ddp or getattr(module, "_is_fsdp_managed_module", False):
        raise ValueError(
            "main_grad=True cannot run under DDP or FSDP2, whose reduction it bypasses"
        )
    local, target = unwrap(weight), unwrap(getattr(weight, "main_grad", None))
    dtype = compute_dtype(weight.dtype)
    fits = isinstance(target, Tensor) and target.is_contiguous() and target.dtype is dtype
    if not fits or target.shape != local.shape or target.device != local.device:
        raise ValueError(
            f"main_grad=True needs weight.main_grad: a contiguous {dtype} tensor of shape "
            f"{tuple(local.shape)} on {local.device}"
        )


def accumulate_main_grad(weight: Any, a: Tensor, b: Tensor) -> Tensor | None:
    """Add `a @ b` to `weight.main_grad`, and return what autograd should get in its place."""
    add_product_(unwrap(weight.main_grad).view(len(a), -1), a, b)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's data parallelism waits for a gradient, and ignores it if this flag is set.
    weight.grad_added_to_main_grad = True
    fill = torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like
    return as_gradient(fill(unwrap(weight)), describe(weight))
