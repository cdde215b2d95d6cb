"""The linears of a sublayer whose inner width the ranks do not divide.

Their weights are cut as by `torch.chunk`, so the last ranks have less, or nothing. Each rank's
inner activations are padded with zeros to a width that tensor cores and FP8 can take.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tpnorm.fused.matmul import Rearrangement
from tpnorm.kernels.spec import FP8_MULTIPLE
from tpnorm.layers.linear import ColumnParallelLinear, RowParallelLinear
from tpnorm.ops.fp8.formats import check_fp8_width
from tpnorm.parallel.empty_shards import bypass_if_empty
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Packing
from tpnorm.parallel.reduction import stand_ins
from tpnorm.torch_internals import FSDP_MARK


def padded(width: int) -> int:
    """Round a width up to one that tensor cores and FP8 can take."""
    return max(width + -width % FP8_MULTIPLE, FP8_MULTIPLE)


def own_width(whole: int, group: Group) -> int:
    """Return how many of an MLP's inner features this rank's activations have."""
    if whole % group.size == 0:
        return whole // group.size
    return padded(len(chunk_range(whole, group.size, group.rank)))


class MayBeEmpty:
    """Lets FSDP2 take a module of whose weight this rank has nothing."""

    _sharding: Any
    _splits_evenly = False

    def __setattr__(self, name: str, value: Any) -> None:
        if FSDP_MARK in self.__dict__ and name in self._sharding.sharded and value is not None:
            bypass_if_empty(getattr(self, name), value)
        super().__setattr__(name, value)


class UnevenColumnLinear(MayBeEmpty, ColumnParallelLinear):
    """A column-parallel linear whose output has `width` features on this rank.

    A packed weight is cut in units of several rows, where no `Shard(0)` of its bias would end. So
    the bias is replicated: each rank adds its own part, and backward sums the gradient.
    """

    def __init__(self, *arguments: Any, width: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        units = self._sharding.layouts["weight"].stored_shape[0]
        own, each = (
            chunk_range(units, self._group.size, self._group.rank),
            self.out_features // units,
        )
        self._own_rows, self._width = (own.start * each, len(own) * each), width
        if width != len(own) * each:
            self._rearrangement = Rearrangement(extra_rows=width - len(own) * each)
        self._sharding.reduce_grad = True

    def local_bias(self) -> Tensor | None:
        if self.bias is None:
            return None
        own = stand_ins(self._sharding, {"bias": self.bias})["bias"].narrow(0, *self._own_rows)
        return F.pad(own, (0, self._width - len(own)))


class UnevenRowLinear(MayBeEmpty, RowParallelLinear):
    """A row-parallel linear whose input has `width` features on this rank."""

    def __init__(self, *arguments: Any, width: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        own = len(chunk_range(self.in_features, self._group.size, self._group.rank))
        self._input_width = width
        if width != own:
            self._rearrangement = Rearrangement(extra_columns=width - own)


def mlp_linears(
    hidden_size: int, ffn_size: int, parts: int, group: Group, bias: bool, **options: Any
) -> tuple[ColumnParallelLinear, RowParallelLinear]:
    """Build an MLP's two linears. The first gives `parts` interleaved values for each feature."""
    is_even = ffn_size % group.size == 0
    if options.get("fp8"):
        check_fp8_width("hidden_size", hidden_size, 1)
        check_fp8_width("ffn_size", ffn_size, group.size if is_even else 1)
    packing = Packing((ffn_size,) * parts, ffn_size) if parts > 1 else 1
    column, row = (hidden_size, parts * ffn_size, bias), (ffn_size, hidden_size, bias)
    if is_even:
        return (
            ColumnParallelLinear(*column, parts=packing, **options),
            RowParallelLinear(*row, **options),
        )
    width = own_width(ffn_size, group)
    return (
        UnevenColumnLinear(*column, parts=packing, width=parts * width, **options),
        UnevenRowLinear(*row, width=width, **options),
    )
