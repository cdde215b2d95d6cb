"""Norm modules. They work on this rank's tokens, and sum their weight gradients in backward."""

import functools
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from tpnorm.fused.activation import Activation, RecomputeModulatedNorm, recompute_norm
from tpnorm.fused.boundary import BoundaryWire, Crossing, PartialSums, boundary, own_tokens
from tpnorm.fused.dtensor_norm import keeping_operands, norm_of_dtensor
from tpnorm.fused.fp8.norm import norm_to_fp8
from tpnorm.fused.halves import MaskRows
from tpnorm.fused.matmul import autocast_dtype
from tpnorm.fused.modulation import local_modulation
from tpnorm.fused.seeds import first_ranks_seed, own_seed
from tpnorm.fused.split_norm import split_norm
from tpnorm.fused.wire import NO_WIRE, Wire
from tpnorm.kernels.spec import Modulation, NormInputs
from tpnorm.layers.base import Device, ParallelModule, check_options
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend
from tpnorm.ops.buffers import check_buffers, deliver
from tpnorm.ops.dropout import drop_threshold
from tpnorm.ops.fp8.formats import check_fp8_dtype
from tpnorm.ops.norm.api import NormKind, buffers_of, fused_norm, resolve_kind
from tpnorm.ops.norm.arguments import NormOptions, SeedSource, modulation_of, one_per_row
from tpnorm.ops.norm.autograd import NormBuffers
from tpnorm.parallel import debug
from tpnorm.parallel.group import Group, TPGroup
from tpnorm.parallel.guard import guard_forward
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import add_parameter, to_local
from tpnorm.parallel.reduction import existing_stand_ins, own_stand_ins, stand_ins, x_bias_stand_in
from tpnorm.torch_internals import unwrap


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
    _vector_names: tuple[str, ...] = ("weight", "bias")
    shard_features = False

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

    def _check_width(self, x: Tensor) -> None:
        checks.check_input("x", x if type(x) is Tensor else unwrap(x))
        if x.shape[-1] != self.hidden_size:
            raise ValueError(
                f"x must end in hidden_size={self.hidden_size}, got shape {tuple(x.shape)}"
            )

    def _vectors(self) -> dict[str, Any]:
        """As attributes, which `parametrize`, `prune` and FSDP1 put in the parameters' place."""
        return {"weight": self.weight, "bias": self.bias}

    def _modulated(self, inputs: NormInputs, modulation: Modulation | None) -> NormInputs:
        if modulation is None:
            return inputs
        summed = self._sharding.reduce_grad
        gate, scale, shift = local_modulation(
            modulation, inputs.x, self._group, summed, self.seq_dim
        )
        return inputs._replace(gate=gate, scale=scale, shift=shift)


class _PlainNorm(_Norm):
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
        self._check_width(x)
        if isinstance(x, DTensor):
            inputs = NormInputs(x, scale=scale, shift=shift, **self._vectors())
            return norm_of_dtensor(self._sharding, options, inputs, buffers_of(out))[0]
        vectors = stand_ins(self._sharding, self._vectors())
        inputs = NormInputs(x, None, vectors["weight"], vectors["bias"])
        if modulation is not None:
            inputs = self._modulated(inputs, modulation)
        return fused_norm(options, inputs, None, None if out is None else NormBuffers(out))[0]

    def _norm_of_own_features(
        self, x: Tensor, options: NormOptions, modulation: Modulation | None, out: Tensor | None
    ) -> Tensor:
        guard_forward(self)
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
        y = split_norm(x, weight, bias, options, width=self.hidden_size, group=group)
        return deliver(y, out)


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

    def _place_mask(
        self, x: Tensor, row_offset: int | None, shards: int = 1
    ) -> tuple[NormOptions, SeedSource]:
        """The options and the seed with which this rank's rows get the mask of one process.

        `x` has as many rows as `shards` ranks.
        """
        group, options = self._group, self._options(row_offset)
        if group.size == 1 or not (options.dropout_p or options.dropout1_p):
            return options, None
        if not self.sequence_parallel:
            return options, functools.partial(first_ranks_seed, x, group)
        if row_offset is not None:
            return options, None
        seed = functools.partial(own_seed, x, group) if debug.enabled(group) else None
        rows = x.numel() // self.hidden_size // shards
        return self._options(group.rank * rows), seed

    def _x_bias(self, x_bias: Tensor | None, x: Tensor) -> Tensor | None:
        if x_bias is None:
            return None
        checks.check_tensor("x_bias", unwrap(x_bias))
        checks.check_operand("x_bias", unwrap(x_bias), (self.hidden_size,), x)
        return x_bias_stand_in(x_bias, self._sharding)

    def _add_norm(
        self,
        x: Tensor,
        x1: Tensor | None,
        residual: Tensor | None,
        x_bias: Tensor | None,
        row_scale: Tensor | None,
        modulation: Modulation | None,
        row_offset: int | None,
        buffers: NormBuffers | None,
    ) -> tuple[Tensor, Any, Tensor]:
        """y, y1 and h."""
        self._check_width(x)
        if isinstance(x, DTensor):
            gate, scale, shift = modulation or (None, None, None)
            vectors = {**self._vectors(), "gate": gate, "scale": scale, "shift": shift}
            inputs = NormInputs(x, residual, x_bias=x_bias, row_scale=row_scale, x1=x1, **vectors)
            return norm_of_dtensor(self._sharding, self._options(row_offset), inputs, buffers)
        if x_bias is not None:
            x_bias = self._x_bias(x_bias, x)
        vectors = stand_ins(self._sharding, self._vectors())
        options, seed = self._place_mask(x, row_offset)
        inputs = NormInputs(x, residual, vectors["weight"], vectors["bias"], x_bias, row_scale)
        if options.two_outputs:
            inputs = inputs._replace(x1=x1, weight1=vectors["weight1"], bias1=vectors["bias1"])
        if modulation is not None:
            inputs = self._modulated(inputs, modulation)
        return fused_norm(options, inputs, seed, buffers)


class AddNorm(_ResidualNorm):
    """What `AddRMSNorm` and `AddLayerNorm` share."""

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
        """`(y, h)`. If `x_bias` is a parameter, its gradient is summed like the weight's. Those of
        `gate`, `scale` and `shift` always are, so they come back whole on every rank.

        Dropout takes the shards to be equal. If they are not, pass each rank's `row_offset`.
        """
        buffers = buffers_of(out, residual_out=residual_out)
        modulation = modulation_of(gate, scale, shift)
        y, _, h = self._add_norm(
            x, None, residual, x_bias, row_scale, modulation, row_offset, buffers
        )
        return y, h

    def _modulate_for_linear(
        self,
        x: Tensor,
        residual: Tensor | None,
        x_bias: Tensor | None,
        row_scale: Tensor | None,
        modulation: Modulation,
    ) -> tuple[Activation, Tensor]:
        """y, which a linear can recompute, and h. The linears run their own collectives."""
        self._check_width(x)
        vectors = stand_ins(self._sharding, self._vectors())
        inputs = NormInputs(
            x, residual, x_bias=self._x_bias(x_bias, x), row_scale=row_scale, **vectors
        )
        inputs = self._modulated(inputs, modulation)
        options, seed = self._place_mask(x, None)
        y, _, h = fused_norm(options, inputs, seed)
        if not torch.is_grad_enabled():
            return Activation(y), h
        again = RecomputeModulatedNorm(recompute_norm(options, x, y.dtype).spec)
        weight, bias = _contiguous(inputs.weight), _contiguous(inputs.bias)
        return Activation(y, again, (h, weight, bias, inputs.scale, inputs.shift)), h

    def _cross(
        self,
        x: Tensor | PartialSums,
        residual: Tensor | None,
        x_bias: Tensor | None,
        row_scale: Tensor | None,
        next_wire: Wire,
    ) -> tuple[Activation, Tensor]:
        """This norm as the middle of a boundary (see `tpnorm.fused.boundary`): y, and h.

        It reduces x if that is partial sums, and gathers y if `next_wire`, the wire of the linear
        that y is for, lets it. Compiled code has no autograd nodes to save, so there the linears
        keep their collectives.
        """
        if next_wire.carries_fp8 and not torch.compiler.is_compiling():
            x = own_tokens(x)
            self._check_width(x)
            inputs = NormInputs(x, residual, x_bias=self._x_bias(x_bias, x), row_scale=row_scale)
            return self._norm_for_linear(inputs, *self._place_mask(x, None), to_fp8=True)
        if isinstance(x, PartialSums):
            before, shards, x_bias, x = x.wire, x.wire.group.size, x.bias, x.take()
            self._check_width(x)
        else:
            before, shards = NO_WIRE, 1  # type: ignore[assignment]
            self._check_width(x)
            x_bias = self._x_bias(x_bias, x)
        options, seed = self._place_mask(x, None, shards)

        after = None
        if next_wire.suits_boundary and not torch.compiler.is_compiling():
            next_wire.check(x)
            debug.check_equal_shards("x", x, self._group)
            after = BoundaryWire(next_wire)
            if dtype := autocast_dtype(x):  # so that the gather moves half the bytes
                options = options._replace(out_dtype=dtype)

        if before is NO_WIRE and after is None:
            vectors = stand_ins(self._sharding, self._vectors())
            inputs = NormInputs(x, residual, x_bias=x_bias, row_scale=row_scale, **vectors)
            y, _, h = fused_norm(options, inputs, seed)
        else:
            vectors, unsummed_over = self._vectors_for_boundary()
            if row_scale is not None:
                row_scale = one_per_row(row_scale, x)
            crossing = Crossing(options, seed, before, after, unsummed_over)
            weight, bias = vectors["weight"], vectors["bias"]
            y, h = boundary(x, residual, weight, bias, x_bias, row_scale, crossing)

        if not torch.is_grad_enabled():
            return Activation(y, wire=after, gathered=after is not None), h
        again = recompute_norm(options, x, y.dtype)
        sources = (h, _contiguous(vectors["weight"]), _contiguous(vectors["bias"]))
        return Activation(y, again, sources, after, gathered=after is not None), h

    def _norm_half(
        self,
        x: Tensor,
        residual: Tensor | None,
        x_bias: Tensor | None,
        rows: MaskRows,
        seed: SeedSource,
        to_fp8: bool,
    ) -> tuple[Activation, Tensor]:
        """y and h for half of a batch. `x_bias` is a stand-in already."""
        options = self._options(rows.offset)._replace(row_gap=rows.gap)
        return self._norm_for_linear(NormInputs(x, residual, x_bias=x_bias), options, seed, to_fp8)

    def _norm_for_linear(
        self, inputs: NormInputs, options: NormOptions, seed: SeedSource, to_fp8: bool
    ) -> tuple[Activation, Tensor]:
        """y and h with no collective, y in the dtype in which a linear will gather it."""
        x, residual, x_bias, row_scale = inputs.x, inputs.residual, inputs.x_bias, inputs.row_scale
        if dtype := autocast_dtype(x):
            options = options._replace(out_dtype=dtype)
        vectors = stand_ins(self._sharding, self._vectors())
        weight, bias, normed = vectors["weight"], vectors["bias"], None
        if to_fp8:
            check_fp8_dtype("x", x.dtype)
            if row_scale is not None:
                row_scale = one_per_row(row_scale, x)
            y, h, normed = norm_to_fp8(x, residual, weight, bias, x_bias, row_scale, options, seed)
        else:
            y, _, h = fused_norm(options, inputs._replace(weight=weight, bias=bias), seed)
        sources = (h, _contiguous(weight), _contiguous(bias))
        return Activation(y, recompute_norm(options, x, y.dtype), sources, in_fp8=normed), h

    def _vectors_for_boundary(self) -> tuple[dict[str, Any], Group | None]:
        """Stand-ins, and the group over which the boundary is to sum their gradients, if it is.

        Outside a coalescing scope it is, so that the sum goes ahead of its all-gather.
        """
        found, requests = existing_stand_ins(self._sharding, self._vectors())
        if not requests:
            return found, None
        summed_elsewhere = any([v is not None and v.requires_grad for v in found.values()])
        if summed_elsewhere or not self._sharding.sums_gradients:
            return {**found, **own_stand_ins(requests)}, None
        return {**found, **own_stand_ins(requests, caller_sums=True)}, self._group


def _contiguous(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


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
        """`(y, y1, h)`."""
        buffers = buffers_of(out, out1, residual_out)
        modulation = modulation_of(gate, scale, shift)
        return self._add_norm(x, x1, residual, x_bias, row_scale, modulation, row_offset, buffers)
