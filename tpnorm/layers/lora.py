"""The low-rank adapter of one parallel linear, or of a router."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpnorm.fused.matmul import Matmul
from tpnorm.layers.base import ParallelModule
from tpnorm.ops.backend import cast, compute_dtype
from tpnorm.parallel import comm
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import add_parameter, as_slices, group_box, init_random, local_box
from tpnorm.parallel.reduction import stand_ins
from tpnorm.parallel.state import gather_whole
from tpnorm.torch_internals import unwrap


class LowRank(ParallelModule):
    """Adds `alpha / rank * b @ a` to some parts of a linear's weight, with a pair for each.

    `parts` cuts the weight's rows, as into q, k and v, and `adapted` says which have a pair. `a`
    and `b` hold those pairs one after the other. Both are whole on every rank, whatever the
    linear's split, and backward sums their gradients. Beside a 16-bit weight they are float32.
    """

    a: nn.Parameter
    b: nn.Parameter

    def __init__(
        self, linear: Any, parts: Sequence[int], adapted: Sequence[bool], rank: int, alpha: float
    ) -> None:
        super().__init__(linear._group, linear.sequence_parallel, linear.seq_dim)
        self.parts, self.adapted = tuple(parts), tuple(adapted)
        self.rank, self.alpha = rank, alpha
        self._of_weight: Layout = linear._sharding.layouts["weight"]
        self._sharding.reduce_grad = True
        where = linear.weight.device, compute_dtype(linear.weight.dtype)
        for name, layout in self._pair_layouts().items():
            add_parameter(self, name, layout, *where)
        self.reset_parameters()

    def _pair_layouts(self) -> dict[str, Layout]:
        a = Layout((sum(self.adapted) * self.rank, self._of_weight.shape[1]))
        return {"a": a, "b": Layout((sum(self.adapted_rows), self.rank))}

    @property
    def adapted_rows(self) -> list[int]:
        return [rows for index, rows in enumerate(self.parts) if self.adapted[index]]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw `a` as `nn.Linear` would and zero `b`, like PEFT. All ranks must call it."""
        bound, a = self._of_weight.shape[-1] ** -0.5, unwrap(self.a)
        init_random(self, "a", lambda t, rng: t.uniform_(-bound, bound, generator=rng))
        if "a" in self._sharding.replicated and not a.is_meta and a.numel():
            a.copy_(comm.broadcast(a.clone(), self._group))  # the ranks' seeds may differ
        unwrap(self.b).zero_()

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}, pairs={sum(self.adapted)}"

    def _factors_of(self, box: list[range], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Cut the whole pairs to two matrices whose product is `box` of the stored weight."""
        layout, (*rows, columns) = self._of_weight, as_slices(box)
        if len(self.parts) > 1:
            blocks = list(b.split(self.adapted_rows))
            for index, is_adapted in enumerate(self.adapted):
                if not is_adapted:
                    blocks.insert(index, b.new_empty((self.parts[index], 0)))
            b = torch.block_diag(*blocks)
        if layout.packing is not None:
            b = layout.packing.interleave(b).unflatten(0, layout.stored_shape[:-1])
        return a[:, columns], b[tuple(rows)].flatten(0, -2)

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Return this rank's `a` and scaled `b` as plain tensors, for one call."""
        whole = stand_ins(self._sharding, {"a": self.a, "b": self.b})
        return whole["a"], whole["b"] * (self.alpha / self.rank)

    def factors(self, matmul: Matmul) -> tuple[Tensor, int]:
        """Return this rank's `[a | b.T]` for one call of the linear, and the width of its `a`."""
        a, b = self._factors_of(group_box(self._of_weight, self._group), *self.matrices())
        if matmul.rearrangement is not None:
            packing, extra_rows, extra_columns = matmul.rearrangement
            a, b = F.pad(a, (0, extra_columns)), F.pad(b, (0, 0, 0, extra_rows))
            b = b if packing is None else packing.separate(b)
        return cast(torch.cat([a, b.t()], 1), matmul.dtype), a.shape[1]

    @torch.no_grad()
    def merge_into(self, weight: Tensor) -> None:
        """Add the adapter's product to this rank's weight. All ranks must call it, FSDP2's too."""
        layouts, local = self._sharding.layouts, unwrap(weight)
        a, b = (gather_whole(getattr(self, name), layouts[name], self._group) for name in "ab")
        box, wide = local_box(weight, self._of_weight, self._group), compute_dtype(weight.dtype)
        a, b = self._factors_of(box, a.to(wide), b.to(wide))
        if local.numel():
            with torch.autocast(local.device.type, enabled=False):
                local.add_((b @ a).view(local.shape), alpha=self.alpha / self.rank)
