"""Column- and row-parallel linear layers. As in Megatron, each runs its own collectives."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from tpnorm.fused.activation import Activation, RecomputeNorm, as_activation
from tpnorm.fused.fp8.matmul import Fp8Matmul
from tpnorm.fused.fp8.mlp import fp8_down
from tpnorm.fused.fp8.wire import Fp8Wire
from tpnorm.fused.linear import ColumnLinear, LinearCall, RowLinear, column_linear, row_linear
from tpnorm.fused.lora import LoraMatmul
from tpnorm.fused.matmul import MainGradMatmul, Matmul, Rearrangement, check_main_grad, matmul_dtype
from tpnorm.fused.wire import SequenceWire, choose_wire
from tpnorm.layers.base import Device, ParallelModule, check_options
from tpnorm.layers.lora import LowRank
from tpnorm.ops import checks
from tpnorm.ops.backend import Backend, check_backend, uses_triton
from tpnorm.ops.fp8.formats import check_fp8_device, check_fp8_dtype, check_fp8_width
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.group import TPGroup, check_even_split
from tpnorm.parallel.guard import check_equal_shards, check_replicated, guard_forward
from tpnorm.parallel.layout import Layout, Packing
from tpnorm.parallel.parameters import add_parameter, init_random, to_local
from tpnorm.parallel.pipelining import in_input_pass, keep_for_weight_pass
from tpnorm.parallel.reduction import stand_ins
from tpnorm.torch_internals import PIPELINING, saved_tensor_hook, unwrap


class LinearOptions(TypedDict, total=False):
    """The keywords that a sublayer passes on to its linears."""

    init_std: float | None
    main_grad: bool
    overlap: bool
    fp8: bool
    tp_group: TPGroup
    sequence_parallel: bool
    seq_dim: int
    device: Device
    dtype: torch.dtype | None


def placement_of(options: LinearOptions) -> tuple[TPGroup, bool, int]:
    """Return the arguments of `ParallelModule`, for a layer whose linears get `options`."""
    return (
        options.get("tp_group"),
        options.get("sequence_parallel", True),
        options.get("seq_dim", 0),
    )


class _Linear(ParallelModule):
    """What the two linears share: their parameters, and the choice of a `Matmul` and a `Wire`."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    adapter: LowRank  # absent without LoRA, where the property `lora` gives None
    _sharded_dim: int  # of the `[out, in]` weight
    _splits_evenly = True  # false for the linears of `tpnorm.layers.uneven`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        packing: Packing | None,
        backend: Backend,
        options: LinearOptions,
    ) -> None:
        check_options(self, options, LinearOptions)
        super().__init__(*placement_of(options))
        main_grad, init_std = options.get("main_grad", False), options.get("init_std")
        self.overlap, self.fp8 = options.get("overlap", False), options.get("fp8", False)
        checks.check_flags(bias=bias, main_grad=main_grad, overlap=self.overlap, fp8=self.fp8)
        checks.check_integer("in_features", in_features)
        checks.check_integer("out_features", out_features)
        shape, sharded_dim = (out_features, in_features), self._sharded_dim
        if self._splits_evenly:
            self._group.divide("in_features" if sharded_dim else "out_features", shape[sharded_dim])
            for part in packing.parts if packing else ():
                self._group.divide("a size in parts", part)
        if init_std is not None:
            checks.check_number("init_std", init_std, 0)
        self.in_features, self.out_features = in_features, out_features
        self.init_std, self.backend = init_std, check_backend(backend)
        self._has_adapter = False
        self._choose_wire()
        self._rearrangement: Rearrangement | None = None
        self._input_width = in_features // self._group.size if sharded_dim else in_features
        self._sharding.main_grad = main_grad
        self._sharding.reduce_grad = self.sequence_parallel
        device, dtype = options.get("device"), options.get("dtype")
        add_parameter(self, "weight", Layout(shape, sharded_dim, packing), device, dtype)
        if bias:
            is_split = self._splits_evenly and not sharded_dim
            layout = Layout(shape[:1], 0 if is_split else None, packing)
            add_parameter(self, "bias", layout, device, dtype)
        else:
            self.register_parameter("bias", None)
        if self.fp8:
            self._check_fp8(sharded_dim)
        self.reset_parameters()

    def _check_fp8(self, sharded_dim: int) -> None:
        ranks = self._group.size if self._splits_evenly else 1
        check_fp8_width("in_features", self.in_features, ranks if sharded_dim else 1)
        check_fp8_width("out_features", self.out_features, 1 if sharded_dim else ranks)
        check_fp8_dtype("dtype", self.weight.dtype)
        check_fp8_device(self.weight.device)

    def _choose_wire(self) -> None:
        wire = choose_wire(self._group, self.sequence_parallel, self.seq_dim, self.overlap)
        if self._has_adapter:  # which needs its input gathered whole, and in 16 bits
            wire = wire.unfused()
        self._takes_fp8 = self.fp8 and not self._has_adapter
        self._wire = Fp8Wire(wire) if self._takes_fp8 and isinstance(wire, SequenceWire) else wire

    @property
    def lora(self) -> LowRank | None:
        return self.adapter if self._has_adapter else None

    def reset_parameters(self) -> None:
        reset_linear(self)

    def set_lora(self, adapter: LowRank | None) -> None:
        """Give the layer an adapter, or take it away once it is merged."""
        if adapter is None:
            del self.adapter
        else:
            self.adapter = adapter
        self._has_adapter = adapter is not None
        self._choose_wire()

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        precision = ", fp8=True" if self.fp8 else ""
        return f"{sizes}, bias={self.bias is not None}, tp={self._group.size}{precision}"

    def _check_input(self, x: Tensor, width: int) -> None:
        """Refuse an input that this layer cannot take, before any collective starts."""
        shape, seq_dim = checks.check_input("x", x), self.seq_dim
        if shape[-1] != width:
            raise ValueError(f"x must end in {width} features on this rank, got {tuple(shape)}")
        if self._wire.splits_tokens:
            if len(shape) < seq_dim + 2:
                raise ValueError(f"x of shape {tuple(shape)} has no sequence at seq_dim={seq_dim}")
            if self._sharded_dim == 1 and shape[seq_dim] % self._group.size:
                check_even_split("x", x, seq_dim, self._group)
        if self.overlap and not x.is_cuda:
            raise ValueError(f"overlap=True needs tensors on a GPU, but x is on {x.device}")

    def _matmul(self, x: Activation) -> tuple[Matmul, Tensor]:
        """Return the matmuls of one call, and the tensor that they train as their weight."""
        weight: Tensor = self.weight
        dtype, trains = matmul_dtype(x.tensor, weight), weight.requires_grad
        if self._sharding.main_grad:
            if trains and torch.is_grad_enabled():
                check_main_grad(self, weight)
            matmul: Matmul = MainGradMatmul(dtype, self._rearrangement, weight)
        else:
            matmul = Matmul(dtype, self._rearrangement)
        compiling = torch.compiler.is_compiling()
        if compiling:  # the compiler cannot trace the quick way to unwrap a DTensor
            weight = to_local(weight)
        if self.fp8:
            check_fp8_dtype("x", dtype)
            if x.tensor.is_cuda and not compiling:
                check_fp8_device(x.tensor.device)  # the layer may have been built elsewhere
            matmul = Fp8Matmul(matmul, weight, uses_triton(x.tensor, self.backend), x.in_fp8)
        if not self._has_adapter:
            return matmul, weight
        if trains and torch.is_grad_enabled():
            raise ValueError("the weight under an adapter must stay frozen: merge_lora to train it")
        factors, in_width = self.adapter.factors(matmul)
        return LoraMatmul(matmul, weight, factors, in_width), factors

    def _compare_ranks(self, x: Activation) -> None:
        """Check the input across the ranks, once each has checked its own."""
        raise NotImplementedError

    def multiply(self, x: Activation, bias: Tensor | None, function: Callable[..., Any]) -> Any:
        """Run an autograd function of `tpnorm.fused` with this layer's matmuls and collectives."""
        self._check_input(x.tensor, self._input_width * (1 if x.gate is None else 2))
        matmul, weight = self._matmul(x)
        guard_forward(self)
        self._compare_ranks(x)
        call = LinearCall(matmul, self._wire, x.recompute, x.gate)
        if not torch.compiler.is_compiling() and PIPELINING in sys.modules and weight.requires_grad:
            # Only a plain wgrad can wait for the weight pass. A checkpoint would recompute there.
            if type(matmul) is Matmul and x.around is None and saved_tensor_hook() is None:
                return keep_for_weight_pass(function(x.tensor, weight, bias, call, *x.sources))
            weight = in_input_pass(weight)
        if x.around is not None:
            return x.around(function, x.tensor, weight, bias, call, *x.sources)
        return function(x.tensor, weight, bias, call, *x.sources)


def _packing(parts: int | Sequence[int] | Packing, out_features: int) -> Packing | None:
    if isinstance(parts, Packing):
        return parts
    checks.check_integer("out_features", out_features)
    if isinstance(parts, Sequence):
        sizes = tuple(parts)
    else:
        checks.check_integer("parts", parts)
        if out_features % parts:
            raise ValueError(f"out_features={out_features} is not divisible by parts={parts}")
        sizes = (out_features // parts,) * parts
    for size in sizes:
        checks.check_integer("each size in parts", size)
    if sum(sizes) != out_features:
        raise ValueError(f"parts={sizes} must add up to out_features={out_features}")
    return Packing(sizes, math.gcd(*sizes)) if len(sizes) > 1 else None


class ColumnParallelLinear(_Linear):
    """A linear layer whose output features are split over the ranks.

    `[s / tp, b, in] -> [s, b, out / tp]`: forward all-gathers the tokens and backward
    reduce-scatters. Without sequence parallelism the input is whole and backward all-reduces.

    Args:
        parts: a count of equal parts, or their sizes. Each is split by itself, so that with 2 this
            rank's output is `[gate_r | up_r]`.
        gather_output: return all `out_features` on every rank.
        init_std: draw normal weights with this deviation.
        main_grad: add the weight's gradient to a float32 `weight.main_grad` that the caller sets.
        overlap: pipeline the collectives that a matmul waits for, through symmetric memory.
        fp8: run the three matmuls in FP8. `backend` is that of its casts.
    """

    _sharded_dim = 0
    _start_gather = staticmethod(ColumnLinear.start_gather)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        parts: int | Sequence[int] | Packing = 1,
        gather_output: bool = False,
        backend: Backend = None,
        **options: Unpack[LinearOptions],
    ) -> None:
        checks.check_flags(gather_output=gather_output)
        packing = _packing(parts, out_features)
        super().__init__(in_features, out_features, bias, packing, backend, options)
        self.gather_output, self._packing = gather_output, packing
        # A sublayer that brings its own packing reads the output in the stored order, with no copy.
        if packing is not None and not gather_output and not isinstance(parts, Packing):
            self._rearrangement = Rearrangement(packing.shard(self._group.size))
        self._gives_parts = self._rearrangement is not None

    def forward(self, x: Tensor | Activation) -> Tensor:
        if not isinstance(x, Activation):
            x = as_activation(x)
        out = self.multiply(x, self.local_bias(), column_linear)
        if not self.gather_output:
            return out
        out = collective(out, self._group, out.dim() - 1, "gather", "slice")
        return out if self._packing is None else self._packing.separate(out, out.dim() - 1)

    def _compare_ranks(self, x: Activation) -> None:
        if x.around is not None:  # the caller has compared the ranks, and started the gather
            return
        if self.sequence_parallel:
            # FP8 scales a norm's own output with no collective, and any other input with one.
            all_reduces = self._takes_fp8 and not isinstance(x.recompute, RecomputeNorm)
            origin = " not straight from a norm (put any hook on all ranks)" if all_reduces else ""
            check_equal_shards("x", x.tensor, self._group, detail=origin)
        else:
            values = x.tensor if x.in_fp8 is None else x.sources[0]
            check_replicated("x", values, self._group)

    def local_bias(self) -> Tensor | None:
        """Return the bias of this rank's output features."""
        bias = self.bias
        if torch.compiler.is_compiling():
            return to_local(bias)
        return in_input_pass(bias) if PIPELINING in sys.modules else bias


class RowParallelLinear(_Linear):
    """A linear layer whose input features are split over the ranks.

    `[s, b, in / tp] -> [s / tp, b, out]`: forward reduce-scatters the tokens and backward
    all-gathers. Without sequence parallelism forward all-reduces and the output is whole. The bias
    is replicated. The other options are as in `ColumnParallelLinear`.
    """

    _sharded_dim = 1
    _start_gather = staticmethod(RowLinear.start_gather)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        backend: Backend = None,
        **options: Unpack[LinearOptions],
    ) -> None:
        super().__init__(in_features, out_features, bias, None, backend, options)

    def forward(self, x: Tensor | Activation) -> Tensor:
        if not isinstance(x, Activation):
            x = as_activation(x)
        bias = self.bias
        if bias is not None:
            bias = stand_ins(self._sharding, {"bias": bias})["bias"]
        gates_in_fp8 = x.gate is not None and self._takes_fp8
        return self.multiply(x, bias, fp8_down if gates_in_fp8 else row_linear)

    def _compare_ranks(self, x: Activation) -> None:
        if self._splits_evenly:
            check_equal_shards("x", x.tensor, self._group)
        else:
            check_equal_shards("x, but for its features,", x.tensor[..., :0], self._group)


def reset_linear(linear: Any) -> None:
    """Draw normal weights with `init_std`, or else `nn.Linear`'s. The bias becomes zero."""
    std, bound = linear.init_std, linear.in_features**-0.5
    if std is None:
        init_random(linear, "weight", lambda t, rng: t.uniform_(-bound, bound, generator=rng))
    else:
        init_random(linear, "weight", lambda t, rng: t.normal_(0, std, generator=rng))
    if linear.bias is not None:
        nn.init.zeros_(unwrap(linear.bias))
    if linear.lora is not None:
        linear.lora.reset_parameters()


def output_is_in_parts(name: str, linear: nn.Module, out_features: int) -> bool:
    """Tell whether a sublayer's first linear gives its output part after part.

    The linear that the sublayer built gives them interleaved. One that a user has built with
    `parts` and put in its place, perhaps inside a wrapper, does not.
    """
    if type(linear) is ColumnParallelLinear:
        return linear._gives_parts
    orders = {
        inner._gives_parts
        for inner in linear.modules()
        if isinstance(inner, ColumnParallelLinear)
        and inner.out_features == out_features
        and inner._packing is not None
    }
    if len(orders) > 1:
        raise ValueError(
            f"{name} holds the original linear, whose output is interleaved, and one with `parts`, "
            "whose output is not: build that one without `parts`"
        )
    return True in orders
