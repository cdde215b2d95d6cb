"""The three matmuls of a linear layer, behind one interface.

    forward:  out     = x @ weight.T
    dgrad:    dx      = dout @ weight
    wgrad:    dweight = dout.T @ x

The autograd functions of the linears call nothing else, so another place for the weight's gradient
is a subclass here and no flag there. FP8 has other operands, and wraps one of these.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpnorm.fused.relay import Relay
from tpnorm.fused.wgrad_stream import may_write_to_callers
from tpnorm.ops.backend import cast, compute_dtype
from tpnorm.parallel.layout import Packing
from tpnorm.parallel.parameters import as_gradient, describe
from tpnorm.torch_internals import FSDP_MARK, running_ddp, unwrap


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would bring `x` for a matmul, if it would."""
    kind = "cuda" if x.is_cuda else x.device.type  # `device` costs host time
    if kind == "meta" or x.dtype is torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def matmul_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype that `x @ weight.T` runs in, as in `nn.Linear`, once the two are seen to fit."""
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}, but weight is on {weight.device}")
    dtype = None if weight.dtype is torch.float64 else autocast_dtype(x)
    if dtype is None and x.dtype is not weight.dtype:
        raise TypeError(f"x is {x.dtype}, but weight is {weight.dtype} and autocast is off")
    return dtype or x.dtype


def add_matmul_(total: Tensor, a: Tensor, b: Tensor, beta: int = 1) -> None:
    """`total = beta * total + a @ b`, with no rounding to the operands' dtype on the way."""
    if a.dtype is total.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)


def token_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class Padding(NamedTuple):
    """How many rows and columns of zeros a weight gets for its matmuls."""

    rows: int
    columns: int

    def add(self, matrix: Tensor) -> Tensor:
        return F.pad(matrix, (0, self.columns, 0, self.rows))

    def remove(self, matrix: Tensor) -> Tensor:
        return matrix[: matrix.shape[0] - self.rows, : matrix.shape[1] - self.columns].contiguous()


class Matmul:
    """The matmuls of one call of a linear layer, in one floating-point dtype.

    It keeps no tensor: the autograd function saves the weight, so that FSDP2 can free it and
    checkpointing can drop it. With a `packing`, the output has the weight's parts one after the
    other, and not interleaved as they are stored.

    With a `relay`, the two halves of a batch share the weight's cast, and the second half's wgrad
    accumulates into the first's. Both wgrads run in the background.
    """

    relay: Relay | None = None

    def __init__(
        self,
        layer: nn.Module,
        x: Tensor,
        weight: Tensor,
        packing: Packing | None = None,
        padding: Padding | None = None,
    ) -> None:
        self.dtype, self.packing, self.padding = matmul_dtype(x, weight), packing, padding

    @property
    def rearranges(self) -> bool:
        return self.packing is not None or self.padding is not None

    def matrix(self, weight: Tensor) -> Tensor:
        """This rank's `[out, in]`, ready to multiply."""
        if self.relay is None:
            return self._prepared(weight)
        matrix = self.relay.take("matrix")
        if matrix is None:
            self.relay.leave("matrix", matrix := self._prepared(weight))
        return matrix

    def _prepared(self, weight: Tensor) -> Tensor:
        matrix = cast(unwrap(weight), self.dtype)
        if matrix.dim() == 3:
            matrix = matrix.flatten(0, 1)
        if self.padding is not None:
            matrix = self.padding.add(matrix)
        return matrix if self.packing is None else self.packing.separate(matrix)

    def bias_vector(self, bias: Tensor) -> Tensor:
        vector = cast(unwrap(bias), self.dtype)
        return vector if self.packing is None else self.packing.separate(vector)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, self.matrix(weight), None if bias is None else self.bias_vector(bias))

    def dgrad(self, dout: Tensor, weight: Tensor) -> Tensor:
        return cast(dout @ self.matrix(weight), self.dtype)  # backward may run under autocast

    def wgrad(self, dout: Tensor, x: Tensor, weight: Any) -> Tensor | None:
        """What autograd gets for the parameter that `weight` describes."""
        dout, x = token_rows(dout).t(), token_rows(x)
        if self.relay is None:
            return self.deliver(torch.mm(dout, x), weight)
        total = self.relay.take("dweight")
        if total is None:
            total = x.new_empty(dout.shape[0], x.shape[1])
            self.relay.start_wgrad(partial(add_matmul_, beta=0), total, dout, x)
            self.relay.leave("dweight", total)
            return None
        self.relay.start_wgrad(add_matmul_, total, dout, x)
        return self.relay.after_wgrads(partial(self.deliver, total, weight))

    def wgrad_dtype(self, weight: Any) -> torch.dtype:
        return weight.dtype

    def deliver(self, dweight: Tensor, weight: Any) -> Tensor | None:
        """`wgrad`'s result, from an `[out, in]` that is computed already."""
        return as_gradient(self._stored_matrix(dweight), weight)

    def bias_grad(self, dout: Tensor, bias: Any) -> Tensor:
        total = token_rows(dout).sum(0, dtype=compute_dtype(dout.dtype))
        return as_gradient(self._stored(total), bias)

    def _stored_matrix(self, dweight: Tensor) -> Tensor:
        return self._stored(dweight if self.padding is None else self.padding.remove(dweight))

    def _stored(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return tensor if self.packing is None else self.packing.interleave(tensor, dim)


class MainGradMatmul(Matmul):
    """The wgrad adds straight into a float32 `weight.main_grad`, by Megatron's convention."""

    def __init__(
        self,
        layer: nn.Module,
        x: Tensor,
        weight: Tensor,
        packing: Packing | None = None,
        padding: Padding | None = None,
    ) -> None:
        super().__init__(layer, x, weight, packing, padding)
        if weight.requires_grad and torch.is_grad_enabled():
            check_main_grad(layer, weight)
        self.parameter: Any = weight  # a saved tensor may come back as another object

    def wgrad(self, dout: Tensor, x: Tensor, weight: Any) -> Tensor | None:
        if self.padding is not None:
            dweight = x.new_empty((dout.shape[-1], x.shape[-1]), dtype=self.wgrad_dtype(weight))
            add_matmul_(dweight, token_rows(dout).t(), token_rows(x), beta=0)
            return self.deliver(dweight, weight)
        parameter, dout = self.parameter, self._stored(token_rows(dout), 1).t()
        total = unwrap(parameter.main_grad).view(len(dout), -1)
        if self.relay is None or not may_write_to_callers(total):
            add_matmul_(total, dout, token_rows(x))
            return self._after_adding()
        self.relay.start_wgrad(add_matmul_, total, dout, token_rows(x))
        ignored = self._after_adding()
        return self.relay.after_wgrads(lambda: ignored)

    def wgrad_dtype(self, weight: Any) -> torch.dtype:
        return compute_dtype(weight.dtype)

    def deliver(self, dweight: Tensor, weight: Any) -> Tensor | None:
        dweight = self._stored_matrix(dweight)
        unwrap(self.parameter.main_grad).view(dweight.shape).add_(dweight)
        return self._after_adding()

    def _after_adding(self) -> Tensor | None:
        parameter = self.parameter
        if not hasattr(parameter, "grad_added_to_main_grad"):
            return None
        # Megatron's data parallelism waits for a gradient, and ignores it if this flag is set.
        parameter.grad_added_to_main_grad = True
        fill = torch.zeros_like if getattr(parameter, "zero_out_wgrad", False) else torch.empty_like
        ignored = None if self.relay is None else self.relay.take("dweight")
        if ignored is None:
            ignored = as_gradient(fill(unwrap(parameter)), describe(parameter))
            if self.relay is not None:  # one for both halves, or autograd would add the two
                self.relay.leave("dweight", ignored)
                return None
        return ignored


def check_main_grad(layer: nn.Module, weight: Tensor) -> None:
    if torch.compiler.is_compiling():
        raise RuntimeError("main_grad=True cannot be compiled: it writes outside the graph")
    if running_ddp() is not None or getattr(layer, FSDP_MARK, False):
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
