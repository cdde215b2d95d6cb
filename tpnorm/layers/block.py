"""Blocks: a sublayer together with its norms.

Each maps `(x, residual) -> (x, residual)`. It leaves the residual add to the norm of the next
block, whose kernel does that add in passing:

    PreNorm              h = x + residual    x = sublayer(norm(h))
    PostNorm, Gemma 3    h = x + residual    x = post_norm(sublayer(norm(h)))
    PostNorm, OLMo 2     h = x + residual    x = post_norm(sublayer(h))
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tpnorm.fused.activation import call_with
from tpnorm.fused.matmul import autocast_dtype
from tpnorm.kernels.spec import NormInputs
from tpnorm.layers.base import ParallelModule, is_plain
from tpnorm.layers.expert_weights import ExpertsGateUp
from tpnorm.layers.linear import ColumnParallelLinear
from tpnorm.layers.norm import AddNorm, AddRMSNorm
from tpnorm.layers.sublayer import Sublayer, is_plain_column


def call_keeping_residual(unit: nn.Module, call: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """Return `call(x, residual, ...)`, which runs `unit`, and keep FSDP2 from rounding `residual`.

    Under mixed precision, a hook of FSDP2's casts a unit's inputs to the parameters' dtype. So a
    residual that is wider than x stays out of the arguments until that hook has run. Its gradient
    comes from the same autograd node as that of x, so FSDP2 still learns when backward is over.
    """
    if not isinstance(unit, FSDPModule) or not args:
        return call(*args, **kw)
    x, residual = args[0], args[1] if len(args) > 1 else kw.get("residual")
    if not (
        isinstance(x, Tensor) and isinstance(residual, Tensor) and residual.itemsize > x.itemsize
    ):
        return call(*args, **kw)
    kw.pop("residual", None)
    with unit.register_forward_pre_hook(lambda _, cast: (cast[0], residual, *cast[2:])):
        return call(x, None, *args[2:], **kw)


class KeepsResidual(nn.Module):
    """A module that is called as `(x, residual)`, and so needs `call_keeping_residual`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, FSDPModule):
            return call_keeping_residual(self, super().__call__, *args, **kwargs)
        return super().__call__(*args, **kwargs)


def first_linear(sublayer: Any) -> Any:
    """Return the tpnorm linear that takes the sublayer's input, if no other code can see that."""
    linear = sublayer.linears()[0] if is_plain(sublayer, Sublayer) else sublayer
    return linear if is_plain_column(linear) else None


def _check_fit(add_norm: AddNorm, sublayer: nn.Module) -> None:
    """Refuse a sublayer whose first linear takes other tokens than the norm gives."""
    linear = sublayer.linears()[0] if isinstance(sublayer, Sublayer) else sublayer
    if not isinstance(linear, ColumnParallelLinear | ExpertsGateUp):
        return
    for name, ours, theirs in (
        ("hidden_size", add_norm.hidden_size, linear.in_features),
        ("kind of tp_group", add_norm._group.mesh is None, linear._group.mesh is None),
        ("tp_group", add_norm._group.process_group, linear._group.process_group),
        ("sequence_parallel", add_norm.sequence_parallel, linear.sequence_parallel),
        ("seq_dim", add_norm.seq_dim, linear.seq_dim),
    ):
        if ours != theirs:
            raise ValueError(f"add_norm and sublayer must have the same {name}")


class PreNorm(KeepsResidual, ParallelModule):
    """`(x, residual) -> (sublayer(y), h)`, where `y, h = add_norm(x, residual)`.

    `sublayer` is any module that takes this rank's tokens. If a tpnorm column-parallel linear in it
    gets y, that linear saves h in its place, which the norm keeps anyway. Backward then computes y
    again and gathers it for the wgrad.
    """

    def __init__(self, add_norm: AddNorm, sublayer: nn.Module) -> None:
        if not isinstance(add_norm, AddNorm):
            raise TypeError(
                f"add_norm must be an AddRMSNorm or AddLayerNorm, got {type(add_norm).__name__}"
            )
        if not isinstance(sublayer, nn.Module):
            raise TypeError(f"sublayer must be an nn.Module, got {type(sublayer).__name__}")
        _check_fit(add_norm, sublayer)
        super().__init__(add_norm._group, add_norm.sequence_parallel, add_norm.seq_dim)
        self.add_norm, self.sublayer = add_norm, sublayer

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        x_bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        gate: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        **sublayer_options: Any,
    ) -> tuple[Tensor, Tensor]:
        """Run the norm with the named keywords, and the sublayer with the others.

        `gate` multiplies x, which is the output of the sublayer before this one.
        """
        add_norm, sublayer = self.add_norm, self.sublayer
        if isinstance(x, DTensor) or not is_plain(add_norm, AddNorm):
            # A hook may change y, so backward cannot compute it again.
            y, h = add_norm(
                x, residual, x_bias=x_bias, row_scale=row_scale, gate=gate, scale=scale, shift=shift
            )
            return sublayer(y, **sublayer_options), h
        linear = first_linear(sublayer)
        inputs = NormInputs(x, residual, None, None, x_bias, row_scale, gate, scale, shift)
        y, h = add_norm.for_linear(inputs, linear)
        if linear is None:
            return call_with(sublayer, y, **sublayer_options), h
        return sublayer(y, **sublayer_options), h


class AddWithoutNorm(AddRMSNorm):
    """An add + norm without the norm: y is h itself, in the dtype in which a linear takes it."""

    def __init__(self, hidden_size: int, **options: Any) -> None:
        super().__init__(hidden_size, elementwise_affine=False, **options)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, **operands: Any
    ) -> tuple[Tensor, Tensor]:
        drops = self.training and self.dropout_p > 0
        if drops or any([operand is not None for operand in operands.values()]):
            # Only the norm's kernel draws masks that do not depend on the group. Its y goes unused.
            _, h = super().forward(x, residual, **operands)
        elif residual is None:
            h = x.to(self.residual_dtype or x.dtype)
        else:
            h = (x + residual).to(self.residual_dtype or residual.dtype)
        return h.to(autocast_dtype(x) or x.dtype), h


class PostNorm(PreNorm):
    """`(x, residual) -> (post_norm(sublayer(y)), h)`, where `y, h = add_norm(x, residual)`."""

    def __init__(self, add_norm: AddNorm, sublayer: nn.Module, post_norm: nn.Module) -> None:
        super().__init__(add_norm, sublayer)
        self.post_norm = post_norm

    def forward(
        self, x: Tensor, residual: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        out, h = super().forward(x, residual, **options)
        return self.post_norm(out), h
