"""The three matmuls of a linear layer, behind one interface.

    forward:  out     = x @ weight.T
    dgrad:    dx      = dout @ weight
    wgrad:    dweight = dout.T @ x

The autograd functions of the linears compute with nothing else. So another number format (FP8),
another trained weight (LoRA) or another place for the weight's gradient (`main_grad`) is a subclass
of `Matmul`, and no flag there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpnorm.fused.activation import Recompute
from tpnorm.ops.backend import cast, compute_dtype
from tpnorm.parallel.layout import Packing
from tpnorm.parallel.parameters import Description, as_gradient, describe
from tpnorm.torch_internals import FSDP_MARK, running_ddp, running_stage, unwrap


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would bring `x` for a matmul, or None if it would not."""
    kind = "cuda" if x.is_cuda else x.device.type  # `device` costs host time
    if kind == "meta" or x.dtype is torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def matmul_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Check that `x @ weight.T` can run, and return its dtype, which is that of `nn.Linear`."""
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}, but weight is on {weight.device}")
    dtype = None if weight.dtype is torch.float64 else autocast_dtype(x)
    if dtype is None and x.dtype is not weight.dtype:
        raise TypeError(f"x is {x.dtype}, but weight is {weight.dtype} and autocast is off")
    return dtype or x.dtype


def add_matmul_(total: Tensor, a: Tensor, b: Tensor, beta: int = 1) -> None:
    """Set `total = beta * total + a @ b`, with no rounding to the operands' dtype on the way."""
    if a.dtype is total.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def token_rows(x: Tensor) -> Tensor:
    """Return `x` as `[tokens, features]`."""
    return x.reshape(-1, x.shape[-1])


class Rearrangement(NamedTuple):
    """How the matrix that a linear multiplies by differs from its stored weight.

    Attributes:
        packing: the matrix has these parts one after the other, which are stored interleaved.
        extra_rows, extra_columns: zeros that bring an uneven shard to a size for tensor cores.
    """

    packing: Packing | None = None
    extra_rows: int = 0
    extra_columns: int = 0

    def apply(self, stored: Tensor) -> Tensor:
        if self.extra_rows or self.extra_columns:
            stored = F.pad(stored, (0, self.extra_columns, 0, self.extra_rows))
        return stored if self.packing is None else self.packing.separate(stored)

    def undo(self, matrix: Tensor) -> Tensor:
        if self.packing is not None:
            matrix = self.packing.interleave(matrix)
        rows, columns = matrix.shape
        return matrix[: rows - self.extra_rows, : columns - self.extra_columns].contiguous()


class Matmul:
    """The matmuls of one call of a linear layer, in one floating-point dtype.

    The first methods turn tensors into *operands*, which only the same class need understand, and
    the rest multiply operands. A `wire` is the one that will gather the operand.

    It keeps no large tensor: the autograd function saves the weight, so that FSDP2 can free it and
    checkpointing can drop it.
    """

    quantizes = False  # whether its operands have fewer digits than `dtype`

    def __init__(self, dtype: torch.dtype, rearrangement: Rearrangement | None = None) -> None:
        self.dtype, self.rearrangement = dtype, rearrangement

    def cast_input(
        self, x: Tensor, recompute: Recompute | None, sources: Sequence[Any], wire: Any
    ) -> tuple[Any, Sequence[Any]]:
        """Return the operand for `x`, and the tensors to save for `recast_input`."""
        operand = x if x.dtype is self.dtype else x.to(self.dtype)
        return operand, (x,) if recompute is None else sources

    def recast_input(self, saved: Sequence[Any], recompute: Recompute | None, wire: Any) -> Any:
        """Return the operand for `x` again, for the wgrad."""
        x = saved[0] if recompute is None else recompute.run(*saved)
        return x if x.dtype is self.dtype else x.to(self.dtype)

    def cast_gradient(self, dout: Any, wire: Any, for_dgrad: bool, for_wgrad: bool) -> Any:
        """Return the operand for the gradient of the output."""
        return dout.contiguous()

    def cast_weight(self, weight: Tensor, for_dgrad: bool = False) -> Any:
        """Return the operand for this rank's `[out, in]` of the weight."""
        matrix = unwrap(weight)
        if matrix.dtype is not self.dtype:
            matrix = matrix.to(self.dtype)
        if matrix.dim() == 3:
            matrix = matrix.flatten(0, 1)
        return matrix if self.rearrangement is None else self.rearrangement.apply(matrix)

    def cast_bias(self, bias: Tensor) -> Tensor:
        """Return the vector to add to the output."""
        vector = cast(unwrap(bias), self.dtype)
        packing = None if self.rearrangement is None else self.rearrangement.packing
        return vector if packing is None else packing.separate(vector)

    def forward(self, x: Any, matrix: Any, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, matrix, None if bias is None else self.cast_bias(bias))

    def dgrad(self, dout: Any, matrix: Any) -> Tensor:
        dx = dout @ matrix  # in another dtype, if backward runs under autocast and forward did not
        return dx if dx.dtype is self.dtype else dx.to(self.dtype)

    def wgrad(self, dout: Any, x: Any, weight: Description) -> Tensor | None:
        """Return what autograd gets as the gradient of the weight."""
        dweight = torch.mm(dout.reshape(-1, dout.shape[-1]).t(), x.reshape(-1, x.shape[-1]))
        return self.deliver(dweight, weight)

    def wgrad_dtype(self, weight: Description) -> torch.dtype:
        """Return the dtype in which `deliver` loses no digits."""
        return weight.dtype

    def deliver(self, dweight: Tensor, weight: Description) -> Tensor | None:
        """Finish `wgrad` from its `[out, in]` product."""
        if self.rearrangement is not None:
            dweight = self.rearrangement.undo(dweight)
        return as_gradient(dweight, weight)

    def bias_grad(self, dout: Any, bias: Description) -> Tensor:
        """Return the gradient of the bias, from the output's gradient before any cast."""
        total = token_rows(dout).sum(0, dtype=compute_dtype(dout.dtype))
        packing = None if self.rearrangement is None else self.rearrangement.packing
        return as_gradient(total if packing is None else packing.interleave(total), bias)


class MainGradMatmul(Matmul):
    """The wgrad adds straight into a float32 `weight.main_grad`, by Megatron's convention."""

    def __init__(
        self, dtype: torch.dtype, rearrangement: Rearrangement | None, parameter: Tensor
    ) -> None:
        super().__init__(dtype, rearrangement)
        self.parameter: Any = parameter  # a saved tensor may come back as another object

    def wgrad(self, dout: Any, x: Any, weight: Description) -> Tensor | None:
        dout, x = token_rows(dout).t(), token_rows(x)
        if self.rearrangement is None:
            add_matmul_(self.main_grad(), dout, x)
            return self.dummy_gradient()
        dweight = x.new_empty((len(dout), x.shape[1]), dtype=self.wgrad_dtype(weight))
        add_matmul_(dweight, dout, x, beta=0)
        return self.deliver(dweight, weight)

    def wgrad_dtype(self, weight: Description) -> torch.dtype:
        return compute_dtype(weight.dtype)

    def deliver(self, dweight: Tensor, weight: Description) -> Tensor | None:
        if self.rearrangement is not None:
            dweight = self.rearrangement.undo(dweight)
        self.main_grad().add_(dweight)
        return self.dummy_gradient()

    def main_grad(self) -> Tensor:
        """Return this rank's `weight.main_grad` as `[out, in]`."""
        return unwrap(self.parameter.main_grad).flatten(0, -2)

    def dummy_gradient(self) -> Tensor | None:
        """Return what autograd gets once `main_grad` has been added to.

        That is None, except under Megatron's data parallelism, which waits for a gradient and then
        ignores it if `grad_added_to_main_grad` is set.
        """
        parameter = self.parameter
        if not hasattr(parameter, "grad_added_to_main_grad"):
            return None
        parameter.grad_added_to_main_grad = True
        fill = torch.zeros_like if getattr(parameter, "zero_out_wgrad", False) else torch.empty_like
        return as_gradient(fill(unwrap(parameter)), describe(parameter))


def check_main_grad(layer: nn.Module, weight: Tensor) -> None:
    """Raise unless backward can add this layer's wgrad into `weight.main_grad`."""
    if torch.compiler.is_compiling():
        raise RuntimeError("main_grad=True cannot be compiled: it writes outside the graph")
    if running_ddp() is not None or getattr(layer, FSDP_MARK, False):
        raise ValueError(
            "main_grad=True cannot run under DDP or FSDP2, whose reduction it bypasses"
        )
    if running_stage() is not None:
        raise ValueError(
            "main_grad=True cannot run under a schedule of torch.distributed.pipelining, which "
            "scales and splits only `grad`"
        )
    local, target = unwrap(weight), unwrap(getattr(weight, "main_grad", None))
    dtype = compute_dtype(weight.dtype)
    fits = isinstance(target, Tensor) and target.is_contiguous() and target.dtype is dtype
    if not fits or target.shape != local.shape or target.device != local.device:
        raise ValueError(
            f"main_grad=True needs weight.main_grad: a contiguous {dtype} tensor of shape "
            f"{tuple(local.shape)} on {local.device}"
        )
