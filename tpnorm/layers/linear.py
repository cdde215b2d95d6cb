"""Column- and row-parallel linear layers."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from tpnorm.kernels.spec import GateSpec
from tpnorm.layers.base import Device, ParallelModule, check_options
from tpnorm.layers.linear_autograd import Plan, column_product, row_product
from tpnorm.layers.main_grad import check_main_grad
from tpnorm.layers.overlap import check_overlap
from tpnorm.layers.recipe import Recipe
from tpnorm.ops import checks
from tpnorm.ops.products import product_dtype
from tpnorm.parallel import debug
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.group import TPGroup, check_even_split
from tpnorm.parallel.guard import guard_ddp
from tpnorm.parallel.layout import Layout, Packing
from tpnorm.parallel.parameters import add_parameter, init_random, operand, unwrap
from tpnorm.parallel.reduction import stand_ins


class LinearOptions(TypedDict, total=False):
    init_std: float | None
    main_grad: bool
    overlap: bool
    tp_group: TPGroup
    sequence_parallel: bool
    seq_dim: int
    device: Device
    dtype: torch.dtype | None


def placement_of(options: LinearOptions) -> tuple[TPGroup, bool, int]:
    """The arguments of `ParallelModule`, for a layer that passes `options` to its linears."""
    return (
        options.get("tp_group"),
        options.get("sequence_parallel", True),
        options.get("seq_dim", 0),
    )


class _Linear(ParallelModule):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        sharded_dim: int,
        packing: Packing | None,
        *,
        init_std: float | None = None,
        main_grad: bool = False,
        overlap: bool = False,
        tp_group: TPGroup = None,
        sequence_parallel: bool = True,
        seq_dim: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(tp_group, sequence_parallel, seq_dim)
        checks.check_flags(bias=bias, main_grad=main_grad, overlap=overlap)
        checks.check_integer("in_features", in_features)
        checks.check_integer("out_features", out_features)
        if sharded_dim:
            self._group.divide("in_features", in_features)
        else:
            self._group.divide("out_features", out_features)
        for part in packing.parts if packing else ():
            self._group.divide("a size in parts", part)
        if init_std is not None:
            checks.check_number("init_std", init_std, 0)
        if overlap:
            check_overlap(self._group, sequence_parallel)
        self.in_features, self.out_features = in_features, out_features
        self.init_std, self.overlap = init_std, overlap
        self._sharding.main_grad = main_grad
        self._sharding.reduce_grad = sequence_parallel
        self._shards_tokens = sequence_parallel and self._group.size > 1
        shape = (out_features, in_features)
        add_parameter(self, "weight", Layout(shape, sharded_dim, packing), device, dtype)
        if bias:
            layout = Layout(shape[:1], None if sharded_dim else 0, packing)
            add_parameter(self, "bias", layout, device, dtype)
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Normal weights with `init_std`, else `nn.Linear`'s for the whole shape; zero bias."""
        std, bound = self.init_std, self.in_features**-0.5
        if std is None:
            init_random(self, "weight", lambda t, rng: t.uniform_(-bound, bound, generator=rng))
        else:
            init_random(self, "weight", lambda t, rng: t.normal_(0, std, generator=rng))
        if self.bias is not None:
            nn.init.zeros_(unwrap(self.bias))

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, tp={self._group.size}"

    def _plan(self, x: Tensor, weight: Tensor, width: int, *rest: Any) -> Plan:
        """Check `x`, and plan the product. `rest` are the plan's optional fields."""
        guard_ddp(weight, self._group)
        shape = checks.check_input("x", x)
        if shape[-1] != width:
            raise ValueError(f"x must end in {width} features on this rank, got {tuple(shape)}")
        if self._shards_tokens and len(shape) < self.seq_dim + 2:
            raise ValueError(f"x of shape {tuple(shape)} has no sequence at seq_dim={self.seq_dim}")
        if self.overlap and not x.is_cuda:
            raise ValueError(f"overlap=True needs tensors on a GPU, but x is on {x.device}")
        dtype, target = product_dtype(x, weight), None
        if self._sharding.main_grad and weight.requires_grad and torch.is_grad_enabled():
            check_main_grad(self, weight)
            target = weight
        sharded = self._shards_tokens
        overlap = self.overlap and sharded
        return Plan(self._group, sharded, self.seq_dim, dtype, overlap, target, *rest)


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
        overlap: pipeline the collectives that a product waits for, through symmetric memory.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        parts: int | Sequence[int] | Packing = 1,
        gather_output: bool = False,
        **options: Unpack[LinearOptions],
    ) -> None:
        check_options(self, options, LinearOptions)
        checks.check_flags(gather_output=gather_output)
        packing = _packing(parts, out_features)
        super().__init__(in_features, out_features, bias, 0, packing, **options)
        self.gather_output, self._packing = gather_output, packing
        # A layer that brings its own packing reads the output in the stored order, with no copy.
        reorder = packing is not None and not gather_output and not isinstance(parts, Packing)
        self._local_packing = packing.shard(self._group.size) if packing and reorder else None

    def forward(self, x: Tensor, *, _recipe: Recipe | None = None) -> Tensor:
        weight = self.weight
        norm = _recipe.spec if _recipe is not None and _recipe.makes(x) else None
        source = () if _recipe is None or norm is None else _recipe.ingredients
        plan = self._plan(x, weight, self.in_features, self._local_packing, norm)
        check = debug.check_equal_shards if self.sequence_parallel else debug.check_replicated
        check("x", x, self._group)
        out = column_product(plan, x, operand(weight), operand(self.bias), *source)
        if not self.gather_output:
            return out
        out = collective(out, self._group, out.dim() - 1, "gather", "slice")
        return out if self._packing is None else self._packing.separate(out, out.dim() - 1)


class RowParallelLinear(_Linear):
    """A linear layer whose input features are split over the ranks.

    `[s, b, in / tp] -> [s / tp, b, out]`: forward reduce-scatters the tokens and backward
    all-gathers. Without sequence parallelism forward all-reduces and the output is whole. The bias
    is replicated. `init_std`, `main_grad` and `overlap` are as in `ColumnParallelLinear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        **options: Unpack[LinearOptions],
    ) -> None:
        check_options(self, options, LinearOptions)
        super().__init__(in_features, out_features, bias, 1, None, **options)

    def forward(self, x: Tensor, *, _gate: GateSpec | None = None) -> Tensor:
        weight, width = self.weight, self.in_features // self._group.size
        plan = self._plan(x, weight, width if _gate is None else 2 * width, None, None, _gate)
        debug.check_equal_shards("x", x, self._group)
        if self._shards_tokens:
            check_even_split("x", x, self.seq_dim, self._group)
        bias = stand_ins(self)["bias"] if self._sharding.replicated else None
        return row_product(plan, x, operand(weight), bias)
