"""Two ways to cut a batch in half: between its sequences, or within each rank's tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.layers.norm import MaskRows
from tpnorm.parallel.group import Group


class Cut(NamedTuple):
    """A cut along `dim` into two `sizes`. The first half takes the larger share of an odd size."""

    dim: int
    sizes: tuple[int, int]
    mask_rows: tuple[MaskRows, MaskRows]
    keeps_sequences_whole: bool
    ranks: int

    def span(self, index: int) -> slice:
        return slice(self.sizes[0], None) if index else slice(self.sizes[0])

    def split(self, x: Tensor) -> list[Tensor]:
        """Cut this rank's tokens into those of each half."""
        return [half.contiguous() for half in x.split(self.sizes, self.dim)]

    def join(self, halves: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(halves), self.dim)

    # A gathered half of a cut sequence has a piece from each rank.

    def _by_rank(self, gathered: Tensor) -> Tensor:
        return gathered.unflatten(self.dim, (self.ranks, -1))

    def _as_tokens(self, by_rank: Tensor) -> Tensor:
        return by_rank.flatten(self.dim, self.dim + 1)

    def join_gathered(self, halves: Sequence[Tensor]) -> Tensor:
        return self._as_tokens(torch.cat([self._by_rank(half) for half in halves], self.dim + 1))

    def split_gathered(self, whole: Tensor) -> list[Tensor]:
        return [self._as_tokens(h) for h in self._by_rank(whole).split(self.sizes, self.dim + 1)]

    def gathered_half(self, whole: Tensor, index: int) -> Tensor:
        return self._as_tokens(self._by_rank(whole).split(self.sizes, self.dim + 1)[index])

    def half_of_all(self, whole: Tensor, index: int) -> Tensor:
        """Cut a tensor for all the group's tokens to those that one half has when gathered."""
        if self.keeps_sequences_whole:
            return whole.split(self.sizes, self.dim)[index]
        return self.gathered_half(whole, index)


class RecomputeHalf(NamedTuple):
    """Takes a half from attention's whole output, which attention keeps for backward anyway."""

    cut: Cut
    half: int

    def run(self, *sources: Any) -> Tensor:
        (whole,) = sources
        return self.cut.gathered_half(whole, self.half)


def choose_cut(x: Tensor, group: Group, seq_dim: int) -> Cut | None:
    """Return the cut for this rank's tokens `x`, or None if it has fewer than two."""
    rows = x.numel() // x.shape[-1]
    start = group.rank * rows
    batch = x.shape[1 - seq_dim] if x.dim() == 3 else 1
    if rows and batch > 1:
        first, second = batch - batch // 2, batch // 2
        masks = MaskRows(start, gap=second), MaskRows(start + first, gap=first)
        return Cut(1 - seq_dim, (first, second), masks, True, group.size)
    length = x.shape[seq_dim]
    if rows and length > 1:
        first, second = length - length // 2, length // 2
        masks = MaskRows(start, gap=0), MaskRows(start + first * (rows // length), gap=0)
        return Cut(seq_dim, (first, second), masks, False, group.size)
    return None
