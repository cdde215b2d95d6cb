"""Norm modules. They work on this rank's tokens, and sum their weight gradients in backward."""

import functools
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from tpnorm.context.stripes import rows_in_mask
from tpnorm.fused.activation import Activation, recompute_norm
from tpnorm.fused.dtensor_norm import keeping_operands, norm_of_dtensor
from tpnorm.fused.fp8.norm import norm_to_fp8
from tpnorm.fused.matmul import autocast_dtype
from tpnorm.fused.modulation import local_modulation
from tpnorm.fused.seeds import first_ranks_seed
from tpnorm.fused.split_norm import split_norm
from tpnorm.kernels.spec import Modulation, NormInputs
from tpnorm.layers.base import Device, ParallelModule, check_options
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend
from tpnorm.ops.buffers import check_buffers, into_buffer
from tpnorm.ops.dropout import drop_threshold
from tpnorm.ops.norm.api import NormKind, buffers_of, fused_norm, resolve_kind
from tpnorm.ops.norm.arguments import NormOptions, SeedSource, modulation_of
from tpnorm.ops.norm.autograd import NormBuffers
from tpnorm.parallel.group import TPGroup
from tpnorm.parallel.guard import check_equal_shards, guard_forward
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import add_parameter, to_local
from tpnorm.parallel.reduction import stand_ins, x_bias_stand_in
from tpnorm.torch_internals import unwrap


class MaskRows(NamedTuple):
    """Where a part of this rank's tokens lies in the dropout mask of one process."""

    offset: int
    gap: int  # how many rows of other parts follow each position
    seed: SeedSource = None  # which all parts must share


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
    """The parameters and options that all norms share."""

    _kind: NormKind = "rms"
    _vector_names: tuple[str, ...] = ("weight", "bias")

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        elementwise_affine: bool = True,
        bias: bool | None = None,
        reduce_grad: bool | None = None,
        shard_features: bool = False,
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
            elementwise_affine=elementwise_affine,
            bias=has_bias,
            zero_centered=zero_centered,
            round_before_weight=round_before_weight,
            reduce_grad=self._sharding.reduce_grad,
            shard_features=shard_features,
        )
        self.shard_features = shard_features
        if shard_features:
            self._group.divide("hidden_size", hidden_size)
            if reduce_grad:
                raise ValueError(
                    "reduce_grad=True sums a replicated weight's gradient, but shard_features=True "
                    "splits the weight: leave reduce_grad out"
                )
        layout = Layout((hidden_size,), 0 if shard_features else None)
        for name in self._vector_names:
            if elementwise_affine and (has_bias or name.startswith("weight")):
                add_parameter(self, name, layout, device, dtype)
            else:
                self.register_parameter(name, None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name in self._vector_names:
            if name in self._sharding.layouts:
                one = name.startswith("weight") and not self.zero_centered
                unwrap(getattr(self, name)).fill_(1 if one else 0)

    def extra_repr(self) -> str:
        split = ", shard_features=True" if self.shard_features else ""
        return f"{self.hidden_size}, eps={self.eps}, tp={self._group.size}{split}"

    def check_width(self, x: Tensor) -> None:
        """Refuse an `x` that does not end in `hidden_size` features."""
        checks.check_input("x", x if type(x) is Tensor else unwrap(x))
        if x.shape[-1] != self.hidden_size:
            raise ValueError(
                f"x must end in hidden_size={self.hidden_size}, got shape {tuple(x.shape)}"
            )

    def _vectors(self) -> dict[str, Any]:
        """Read the vectors as attributes, since `parametrize`, `prune` and FSDP1 replace those."""
        return {"weight": self.weight, "bias": self.bias}

    def _modulated(self, inputs: NormInputs) -> NormInputs:
        """Return `inputs` with a gate, scale and shift whose gradients backward sums."""
        modulation = Modulation(inputs.gate, inputs.scale, inputs.shift)
        summed = self._sharding.reduce_grad
        gate, scale, shift = local_modulation(
            modulation, inputs.x, self._group, summed, self.seq_dim
        )
        return inputs._replace(gate=gate, scale=scale, shift=shift)


class _PlainNorm(_Norm):
    """A norm without a residual add."""

    def _options(self) -> NormOptions:
        return NormOptions(
            self._centered,
            self.eps,
            self.zero_centered,
            self.round_before_weight,
            self.out_dtype,
            self.backend,
        )

    def forward(
        self,
        x: Tensor,
        *,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        options, modulation = self._options(), modulation_of(None, scale, shift)
        if self.shard_features:
            return self._norm_of_own_features(x, options, modulation, out)
        self.check_width(x)
        if isinstance(x, DTensor):
            inputs = NormInputs(x, scale=scale, shift=shift, **self._vectors())
            return norm_of_dtensor(self._sharding, options, inputs, buffers_of(out))[0]
        vectors = stand_ins(self._sharding, self._vectors())
        inputs = NormInputs(x, None, vectors["weight"], vectors["bias"])
        if modulation is not None:
            inputs = self._modulated(inputs._replace(scale=scale, shift=shift))
        return fused_norm(options, inputs, None, None if out is None else NormBuffers(out))[0]

    def _norm_of_own_features(
        self, x: Tensor, options: NormOptions, modulation: Modulation | None, out: Tensor | None
    ) -> Tensor:
        group, shape = self._group, checks.check_input("x", x)
        own_width = self.hidden_size // group.size
        if shape[-1] != own_width:
            raise ValueError(
                f"with shard_features=True x must end in this rank's {own_width} of "
                f"hidden_size={self.hidden_size} features, got shape {tuple(shape)}"
            )
        if modulation is not None:
            raise ValueError("with shard_features=True, apply scale and shift to the norm's result")
        weight, bias = to_local(self.weight), to_local(self.bias)
        if out is not None:
            needs_grad = checks.records_grad(x, weight, bias)
            check_buffers({"out": (out, self.out_dtype or x.dtype)}, shape, x, needs_grad)
        guard_forward(self)
        y = split_norm(x, weight, bias, options, width=self.hidden_size, group=group)
        return into_buffer(y, out)


class RMSNorm(_PlainNorm):
    """`rms_norm` as a module: `[..., hidden_size]` in and out, any number of rows on each rank.

    With `reduce_grad` (by default `sequence_parallel`), backward all-reduces the gradients of the
    weight and bias. Set it too for a per-head norm, which sees only this rank's heads.

    With `shard_features`, x is `[..., hidden_size / tp]`: every rank has all the tokens and its own
    features, as after a column-parallel linear. The weight is split too, and the statistics span
    the group, at one small all-reduce each way (two in LayerNorm's forward).

    A DTensor gives a DTensor of the same placement, and that placement overrides `reduce_grad`.
    """


class LayerNorm(_PlainNorm):
    """`layer_norm` as a module, with the options of `RMSNorm`. It has a bias by default."""

    _kind = "layer"


class _ResidualNorm(_Norm):
    """A norm of `dropout(x) + residual`."""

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

    def _options(self, row_offset: int | None) -> NormOptions:
        adds, dropout_p = True, self.dropout_p if self.training else 0.0
        return NormOptions(  # by position, since keywords cost host time
            self._centered,
            self.eps,
            self.zero_centered,
            self.round_before_weight,
            self.out_dtype,
            self.backend,
            adds,
            self.residual_dtype,
            dropout_p,
            row_offset or 0,
            self.seq_dim,
        )

    def _place_mask(self, x: Tensor, row_offset: int | None) -> tuple[NormOptions, SeedSource]:
        """Return the options and the seed that give this rank's rows the mask of one process."""
        group, options = self._group, self._options(row_offset)
        if not (options.dropout_p or options.dropout1_p):
            return options, None
        seed: SeedSource = None
        if group.size > 1 and not self.sequence_parallel:
            seed = functools.partial(first_ranks_seed, x, group)
        elif group.size > 1 and row_offset is None:
            guard_forward(self)
            check_equal_shards("x, under dropout without row_offset,", x, group)
            options = self._options(group.rank * (x.numel() // self.hidden_size))
        return self._in_whole_row(options, x), seed

    def _in_whole_row(self, options: NormOptions, x: Tensor) -> NormOptions:
        """With a `cp_group`, move the rows of `x` from their stripe's mask to the whole row's."""
        cp = self._sharding.cp
        if cp.size == 1:
            return options
        offset, gap = rows_in_mask(x, self.seq_dim, options.row_offset, options.row_gap, cp)
        return options._replace(row_offset=offset, row_gap=gap)

    def _with_parameters(self, given: NormInputs) -> NormInputs:
        """Add this norm's parameters to the caller's tensors.

        Each vector that is whole on every rank passes through the node that sums its gradient.
        """
        x, residual, _, _, x_bias, row_scale, gate, scale, shift, x1, _, _ = given
        self.check_width(x)
        if x_bias is not None:
            checks.check_tensor("x_bias", unwrap(x_bias))
            checks.check_operand("x_bias", unwrap(x_bias), (self.hidden_size,), x)
            x_bias = x_bias_stand_in(x_bias, self._sharding)
        vectors = stand_ins(self._sharding, self._vectors())
        weight, bias = vectors["weight"], vectors["bias"]
        inputs = NormInputs(x, residual, weight, bias, x_bias, row_scale, gate, scale, shift, x1)
        if "weight1" in vectors:
            inputs = inputs._replace(weight1=vectors["weight1"], bias1=vectors["bias1"])
        if gate is None and scale is None and shift is None:
            return inputs
        return self._modulated(inputs)

    def _add_norm(
        self, given: NormInputs, row_offset: int | None, buffers: NormBuffers | None
    ) -> tuple[Tensor, Any, Tensor]:
        """Return y, y1 and h."""
        if isinstance(given.x, DTensor):
            self.check_width(given.x)
            inputs = given._replace(**self._vectors())
            return norm_of_dtensor(self._sharding, self._options(row_offset), inputs, buffers)
        inputs = self._with_parameters(given)
        options, seed = self._place_mask(given.x, row_offset)
        return fused_norm(options, inputs, seed, buffers)


class AddNorm(_ResidualNorm):
    """The base of `AddRMSNorm` and `AddLayerNorm`."""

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
        row_offset: int | None = None,
        out: Tensor | None = None,
        residual_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `(y, h)`, where `h = dropout(x) + residual` and `y = norm(h)`.

        If `x_bias` is a parameter, its gradient is summed like the weight's. Those of `gate`,
        `scale` and `shift` always are, so they come back whole on every rank.

        Dropout takes the shards to be equal. If they are not, pass each rank's `row_offset`.
        """
        given = NormInputs(x, residual, None, None, x_bias, row_scale, gate, scale, shift)
        y, _, h = self._add_norm(given, row_offset, buffers_of(out, residual_out=residual_out))
        return y, h

    def for_linear(
        self, inputs: NormInputs, linear: Any, rows: MaskRows | None = None
    ) -> tuple[Activation, Tensor]:
        """Do what `forward` does, and return y as an `Activation` that follows from h.

        Args:
            inputs: the tensors that `forward` takes.
            linear: the column-parallel linear that alone will read y, or None. y is then written
                as that linear gathers it: in autocast's dtype, or in FP8.
            rows: where x lies among this rank's tokens, if it is only a part of them.
        """
        x, inputs = inputs.x, self._with_parameters(inputs)
        if rows is None:
            options, seed = self._place_mask(x, row_offset=None)
        else:
            options, seed = self._options(rows.offset)._replace(row_gap=rows.gap), rows.seed
            options = self._in_whole_row(options, x)
        if linear is not None and (dtype := autocast_dtype(x)):
            options = options._replace(out_dtype=dtype)

        in_fp8 = None
        if (
            linear is not None
            and linear._takes_fp8
            and modulation_of(inputs.gate, inputs.scale, inputs.shift) is None
            and not torch.compiler.is_compiling()  # in these two cases the linear casts y itself
        ):
            y, h, in_fp8 = norm_to_fp8(options, inputs, seed)
        else:
            y, _, h = fused_norm(options, inputs, seed)
        vectors = [v if v is None else v.contiguous() for v in (inputs.weight, inputs.bias)]
        sources = (h, *vectors, inputs.scale, inputs.shift)
        return Activation(y, recompute_norm(options, x, y.dtype), sources, None, in_fp8), h


class AddRMSNorm(AddNorm):
    """`add_rms_norm` as a module, with the options of `RMSNorm`, `dropout_p` and `residual_dtype`.

    Ranks that are seeded alike get the dropout mask of one process.
    """


class AddLayerNorm(AddNorm):
    """`add_layer_norm` as a module, with the options of `AddRMSNorm`. It has a bias by default."""

    _kind = "layer"


class ParallelAddNorm(_ResidualNorm):
    """`parallel_add_norm` as a module: `norm`, `dropout1_p` and the options of `AddRMSNorm`."""

    _vector_names = ("weight", "bias", "weight1", "bias1")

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

    def _vectors(self) -> dict[str, Any]:
        return {**super()._vectors(), "weight1": self.weight1, "bias1": self.bias1}

    def _options(self, row_offset: int | None) -> NormOptions:
        rate = self.dropout_p if self.dropout1_p is None else self.dropout1_p
        options = super()._options(row_offset)
        return options._replace(two_outputs=True, dropout1_p=rate if self.training else 0.0)

    def forward(
        self,
        x: Tensor,
        x1: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        x_bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        gate: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        row_offset: int | None = None,
        out: Tensor | None = None,
        out1: Tensor | None = None,
        residual_out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return `(y, y1, h)`, where y1 is the norm of h with `weight1` and `bias1`."""
        given = NormInputs(x, residual, None, None, x_bias, row_scale, gate, scale, shift, x1)
        return self._add_norm(given, row_offset, buffers_of(out, out1, residual_out))
