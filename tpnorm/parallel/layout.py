"""How a parameter is stored and split. Layouts live on the module, where copies keep them.

A packed weight, such as gate and up, is stored as `blocks` runs of rows, each with its share of
every part. An even cut of dimension 0 is then right for any group size, so a plain DTensor
`Shard(0)` describes it. It is 3-D so that it cannot be taken for an `nn.Linear` weight.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpnorm.parallel.group import Group


class Packing:
    def __init__(self, parts: tuple[int, ...], blocks: int) -> None:
        self.parts, self.blocks = parts, blocks

    def shard(self, ranks: int) -> "Packing":
        return Packing(tuple([part // ranks for part in self.parts]), self.blocks // ranks)

    def interleave(self, x: Tensor, dim: int = 0) -> Tensor:
        """Part after part -> the stored order."""
        pieces = [p.unflatten(dim, (self.blocks, -1)) for p in x.split(list(self.parts), dim)]
        return torch.cat(pieces, dim + 1).flatten(dim, dim + 1)

    def separate(self, x: Tensor, dim: int = 0) -> Tensor:
        """The stored order -> part after part."""
        shares = [part // self.blocks for part in self.parts]
        pieces = x.unflatten(dim, (self.blocks, sum(shares))).split(shares, dim + 1)
        return torch.cat([piece.flatten(dim, dim + 1) for piece in pieces], dim)


class Layout(NamedTuple):
    shape: tuple[int, ...]  # unsharded, as in nn.Linear
    dim: int | None = None  # the sharded dimension; None if replicated
    packing: Packing | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.packing is None or len(self.shape) == 1:
            return self.shape
        unit = math.gcd(*self.packing.parts)
        return (unit, self.shape[0] // unit, self.shape[1])


class Sharding:
    """What tpnorm knows of one module's own parameters."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.layouts: dict[str, Layout] = {}
        self.replicated: list[str] = []
        self.reduce_grad = False  # sum the replicated parameters' gradients over the group
        self.takes_float32 = True  # the module can compute with float32 copies of them
        self.main_grad = False  # the weight's gradient goes to `weight.main_grad`
        # Set by `tpnorm.parallel.reduction` during a pass, and never copied.
        self.coalesced: dict[str, Tensor] | None = None
        self.nodes: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "coalesced": None, "nodes": []}


def sharding_of(module: nn.Module) -> Sharding | None:
    return module.__dict__.get("_sharding")
