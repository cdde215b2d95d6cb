"""The low-rank adapter of stacked experts."""

from torch import Tensor

from tpnorm.layers.lora import LowRank
from tpnorm.layers.uneven import MayBeEmpty
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import as_slices, to_local


class ExpertsLowRank(MayBeEmpty, LowRank):
    """A pair for each of the stacked experts, on the rank that has the expert.

    `a` is `[experts, rank, in]` and `b` is `[experts, out, rank]`.
    """

    def _pair_layouts(self) -> dict[str, Layout]:
        experts, rows, columns = self._of_weight.shape
        a, b = (experts, self.rank, columns), (experts, rows, self.rank)
        return {"a": Layout(a, dim=0), "b": Layout(b, dim=0)}

    def _factors_of(self, box: list[range], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        experts, rows, columns = as_slices(box)
        return a[experts, :, columns], b[experts, rows]

    def matrices(self) -> tuple[Tensor, Tensor]:
        return to_local(self.a), to_local(self.b) * (self.alpha / self.rank)
