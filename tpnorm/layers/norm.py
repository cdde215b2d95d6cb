"""Norm modules. They work on this rank's tokens, and sum their weight gradients in backward."""

import functools
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from tpnorm.kernels.spec import NormSpec
from tpnorm.layers.base import Device, ParallelModule, check_options
from tpnorm.layers.norm_dtensor import keeping_operands, norm_of_dtensor
from tpnorm.layers.recipe import Recipe
from tpnorm.layers.seed import first_ranks_seed
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend, uses_triton
from tpnorm.ops.dropout import Seed, drop_threshold
from tpnorm.ops.norm import NormKind, resolve_kind
from tpnorm.ops.norm_call import fused_norm
from tpnorm.parallel import debug
from tpnorm.parallel.group import TPGroup
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import add_parameter, unwrap
from tpnorm.parallel.reduction import stand_in, stand_ins


class _NormOptions(TypedDict, total=False):
    elementwise_affine: bool
    bias: bool | None
    reduce_grad: bool | None
    zero_centered: bool
    round_before_weight: bool
    out_dtype: torch.dtype | None
    backend: Backend
    tp_group: TPGroup
    sequence_parallel: bool
    seq_dim: int
    device: Device
    dtype: torch.dtype | None


class _Norm(ParallelModule):
    _kind: NormKind = "rms"
    _suffixes: tuple[str, ...] = ("",)  # one weight and bias for each output

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        elementwise_affine: bool = True,
        bias: bool | None = None,
        reduce_grad: bool | None = None,
        zero_centered: bool = False,
        round_before_weight: bool = False,
        out_dtype: torch.dtype | None = None,
        backend: Backend = None,
        tp_group: TPGroup = None,
        sequence_parallel: bool = True,
        seq_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tp_group, sequence_parallel, seq_dim)
        self._centered, self.eps = resolve_kind(self._kind, eps)
        checks.check_integer("hidden_size", hidden_size)
        checks.check_number("eps", self.eps, 0)
        if out_dtype is not None:
            checks.check_dtype("out_dtype", out_dtype)
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.zero_centered, self.round_before_weight = zero_centered, round_before_weight
        self.out_dtype, self.backend = out_dtype, check_backend(backend)
        self._sharding.reduce_grad = sequence_parallel if reduce_grad is None else reduce_grad
        has_bias = self._centered if bias is None else bias
        checks.check_flags(
            elementwise_affine=elementwise_affine, bias=has_bias, zero_centered=zero_centered,
            round_before_weight=round_before_weight, reduce_grad=self._sharding.reduce_grad,
        )  # fmt: skip
        for suffix in self._suffixes:
            for name, wanted in (("weight" + suffix, True), ("bias" + suffix, has_bias)):
                if elementwise_affine and wanted:
                    add_parameter(self, name, Layout((hidden_size,)), device, dtype)
                else:
                    self.register_parameter(name, None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name in self._sharding.replicated:
            one = name.startswith("weight") and not self.zero_centered
            unwrap(getattr(self, name)).fill_(1 if one else 0)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, tp={self._group.size}"

    def _vectors(
        self, x: Tensor, x_bias: Tensor | None = None, owner: Any = None
    ) -> tuple[Tensor | None, ...]:
        """`owner` holds the parameters, if their gradients take another route than usual."""
        owner = self if owner is None else owner
        if checks.check_input("x", x)[-1] != self.hidden_size:
            raise ValueError(
                f"x must end in hidden_size={self.hidden_size}, got shape {tuple(x.shape)}"
            )
        if x_bias is not None:
            checks.check_tensor("x_bias", unwrap(x_bias))
            checks.check_operand("x_bias", unwrap(x_bias), (self.hidden_size,), x)
            x_bias = stand_in(x_bias, owner._sharding)
        get = stand_ins(owner).get
        return x_bias, get("weight"), get("bias"), get("weight1"), get("bias1")


class _PlainNorm(_Norm):
    def forward(self, x: Tensor, *, out: Tensor | None = None) -> Tensor:
        if isinstance(x, DTensor):
            return norm_of_dtensor(self, 1, x, (out, None, None))[0]
        return fused_norm(
            self._centered, 1, x, self._vectors(x), self.eps, self.zero_centered,
            self.round_before_weight, self.out_dtype, self.backend, (out, None, None),
        )[0]  # fmt: skip


class RMSNorm(_PlainNorm):
    """`rms_norm` as a module: `[..., hidden_size]` in and out, any number of rows on each rank.

    With `reduce_grad` (by default `sequence_parallel`), backward all-reduces the gradients of the
    weight and bias. Set it too for a per-head norm, which sees only this rank's heads.

    A DTensor gives a DTensor of the same placement, and that placement overrides `reduce_grad`.
    """


class LayerNorm(_PlainNorm):
    """`layer_norm` as a module, with the options of `RMSNorm`. It has a bias by default."""

    _kind = "layer"


class _ResidualNorm(_Norm):
    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        dropout_p: float = 0.0,
        residual_dtype: torch.dtype | None = None,
        **options: Unpack[_NormOptions],
    ) -> None:
        check_options(self, options, _NormOptions)
        super().__init__(hidden_size, eps, **options)
        drop_threshold("dropout_p", dropout_p)
        if residual_dtype is not None:
            checks.check_dtype("residual_dtype", residual_dtype)
        self.dropout_p, self.residual_dtype = dropout_p, residual_dtype

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dropout_p={self.dropout_p}"

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        return super().register_forward_pre_hook(keeping_operands(hook), **options)

    def _group_seed(self, x: Tensor, own_offset: bool) -> Seed:
        if self.sequence_parallel:
            if not own_offset:
                debug.check_equal_shards("x, under dropout without row_offset,", x, self._group)
            return None
        return first_ranks_seed(x, self._group)

    def _add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        vectors: tuple[Tensor | None, ...],
        row_scale: Tensor | None,
        row_offset: int | None,
        buffers: tuple[Tensor | None, ...],
        x1: Tensor | None = None,
        dropout1_p: float = 0.0,
    ) -> tuple[Tensor, Any, Tensor]:
        p, p1 = (self.dropout_p, dropout1_p) if self.training else (0.0, 0.0)
        group, mask_source = self._group, None
        if (p or p1) and group.size > 1:
            if not self.sequence_parallel or debug.enabled(group):
                mask_source = functools.partial(self._group_seed, x, row_offset is not None)
            if self.sequence_parallel and row_offset is None:
                row_offset = group.rank * (x.numel() // self.hidden_size)
        return fused_norm(
            self._centered, 1 + len(self._suffixes), x, vectors, self.eps, self.zero_centered,
            self.round_before_weight, self.out_dtype, self.backend, buffers, residual,
            self.residual_dtype, row_scale, p, None, row_offset or 0, self.seq_dim, x1, p1,
            mask_source,
        )  # fmt: skip


class AddNorm(_ResidualNorm):
    """What `AddRMSNorm` and `AddLayerNorm` share."""

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        x_bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        row_offset: int | None = None,
        out: Tensor | None = None,
        residual_out: Tensor | None = None,
        _recipe: Recipe | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`(y, h)`. If `x_bias` is a parameter, its gradient is summed like the weight's.

        Dropout takes the shards to be equal. If they are not, pass each rank's `row_offset`.
        """
        buffers = (out, None, residual_out)
        if isinstance(x, DTensor):
            y, _, h = norm_of_dtensor(self, 2, x, buffers, residual, x_bias, row_scale, row_offset)
            return y, h
        vectors = self._vectors(x, x_bias)
        y, _, h = self._add_norm(x, residual, vectors, row_scale, row_offset, buffers)
        if _recipe is not None:
            spec = NormSpec(
                self._centered, float(self.eps), self.zero_centered,
                x.dtype if self.round_before_weight else None, y.dtype, None, False, 0, 0, 0, 0, 0,
                uses_triton(x, self.backend),
            )  # fmt: skip
            _recipe.fill(y, spec, h, vectors[1], vectors[2])
        return y, h


class AddRMSNorm(AddNorm):
    """`add_rms_norm` as a module, with the options of `RMSNorm`, `dropout_p` and `residual_dtype`.

    Ranks that are seeded alike get the dropout mask of one process.
    """


class AddLayerNorm(AddNorm):
    """`add_layer_norm` as a module, with the options of `AddRMSNorm`. It has a bias by default."""

    _kind = "layer"


class ParallelAddNorm(_ResidualNorm):
    """`parallel_add_norm` as a module: `norm`, `dropout1_p` and the options of `AddRMSNorm`."""

    _suffixes = ("", "1")

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        norm: NormKind = "rms",
        dropout_p: float = 0.0,
        dropout1_p: float | None = None,
        residual_dtype: torch.dtype | None = None,
        **options: Unpack[_NormOptions],
    ) -> None:
        self._kind = norm
        super().__init__(
            hidden_size, eps, dropout_p=dropout_p, residual_dtype=residual_dtype, **options
        )
        if dropout1_p is not None:
            drop_threshold("dropout1_p", dropout1_p)
        self.dropout1_p = dropout1_p

    def forward(
        self,
        x: Tensor,
        x1: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        x_bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        row_offset: int | None = None,
        out: Tensor | None = None,
        out1: Tensor | None = None,
        residual_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`(y, y1, h)`."""
        p1 = self.dropout_p if self.dropout1_p is None else self.dropout1_p
        buffers = (out, out1, residual_out)
        if isinstance(x, DTensor):
            operands = residual, x_bias, row_scale, row_offset, x1, p1
            return norm_of_dtensor(self, 3, x, buffers, *operands)
        vectors = self._vectors(x, x_bias)
        return self._add_norm(x, residual, vectors, row_scale, row_offset, buffers, x1, p1)
