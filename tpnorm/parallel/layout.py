"""How a parameter is stored and split. Layouts live on the module, where copies keep them.

A packed weight, such as gate and up, is stored as `blocks` runs of rows, each with its share of
every part. An even cut of dimension 0 is then right for any group size, so a plain DTensor
`Shard(0)` describes it. It is 3-D so that it cannot be taken for an `nn.Linear` weight.
"""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpnorm.parallel.group import Group
from tpnorm.torch_internals import child_slots, parameter_slots


class Packing:
    """The stored order of a packed weight: `blocks` runs, each with its share of all `parts`."""

    def __init__(self, parts: tuple[int, ...], blocks: int) -> None:
        self.parts, self.blocks = parts, blocks

    def shard(self, ranks: int) -> "Packing":
        return Packing(tuple([part // ranks for part in self.parts]), self.blocks // ranks)

    def interleave(self, x: Tensor, dim: int = 0) -> Tensor:
        """Reorder `x`, which has one part after the other along `dim`, into the stored order."""
        pieces = [p.unflatten(dim, (self.blocks, -1)) for p in x.split(list(self.parts), dim)]
        return torch.cat(pieces, dim + 1).flatten(dim, dim + 1)

    def separate(self, x: Tensor, dim: int = 0) -> Tensor:
        """Undo `interleave`."""
        shares = [part // self.blocks for part in self.parts]
        pieces = x.unflatten(dim, (self.blocks, sum(shares))).split(shares, dim + 1)
        return torch.cat([piece.flatten(dim, dim + 1) for piece in pieces], dim)


class Layout(NamedTuple):
    """How one parameter is split."""

    shape: tuple[int, ...]  # unsharded, as in nn.Linear
    dim: int | None = None  # the sharded dimension; None if replicated
    packing: Packing | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.packing is None or len(self.shape) == 1:
            return self.shape
        unit = math.gcd(*self.packing.parts)
        return (unit, self.shape[0] // unit, self.shape[1])


# Where a parameter's values go when torch makes it a computed attribute: under `parametrize`,
# `weight_norm` in its two forms, and `prune`.
_STORED_AS = (
    "{}",
    "parametrizations.{}.original",
    "parametrizations.{}.original1",
    "{}_v",
    "{}_orig",
    "{}_mask",
)


class Sharding:
    """What tpnorm knows of one module's own parameters."""

    def __init__(self, group: Group, owner: str = "", *, is_layer: bool = True) -> None:
        self.group = group
        self.cp = Group(None)  # the ranks that split each row, as `context_parallel` sets it
        self.owner = owner  # the name of the module's class, for messages
        self.is_layer = is_layer  # one of tpnorm's, which can compute with float32 copies
        self.layouts: dict[str, Layout] = {}
        self.replicated: list[str] = []
        self.sharded: list[str] = []
        self.reduce_grad = False  # sum the replicated parameters' gradients over the group
        self.main_grad = False  # the weight's gradient goes to `weight.main_grad`
        self.loads = 0  # how many state dicts it has loaded
        self.repeats_itself = False  # it was given a whole weight whose shards are identical

        # For a user's module that `replicate` has adopted.
        self.adopted = False
        self.needs_broadcast = False  # it has yet to get the first rank's values
        self.number = 0  # the same on every rank, and most likely another for each module
        self.identity: Any = None  # that number's bits, as a tensor
        self._reset_call_state()

    def _reset_call_state(self) -> None:
        """Reset what belongs to the calls of this very module, and so not to a copy of it."""
        self.unchecked = True  # the ranks have not compared its weights since they were set
        self.ddp: weakref.ref[Any] | None = None  # the DDP that wraps it directly
        self.offers: dict[str, Any] = {}
        self.traced_offers: dict[str, Any] = {}
        self.swapped = False
        self.nodes: list[weakref.ref[Any]] = []
        self.awaited: tuple[weakref.ref[Any], int] | None = None
        self.x_bias_is_parameter: Any = None

    def __getstate__(self) -> dict[str, Any]:
        clean = Sharding.__new__(Sharding)
        clean.__dict__.update(self.__dict__)
        clean._reset_call_state()
        return clean.__dict__

    @property
    def sums_gradients(self) -> bool:
        return self.reduce_grad and self.group.size > 1

    def add(self, name: str, layout: Layout) -> None:
        self.layouts[name] = layout
        self.replicated = [key for key, found in self.layouts.items() if found.dim is None]
        self.sharded = [key for key, found in self.layouts.items() if found.dim is not None]

    def stored_layouts(self, module: nn.Module) -> dict[str, Layout]:
        """The layouts under every name that `state_dict` may have for their tensors.

        The other names count only once torch has replaced the parameter. Until then, a `sink_mask`
        beside a parameter `sink` is some other tensor.
        """
        return {
            pattern.format(name): layout
            for pattern in reversed(_STORED_AS)  # so that a parameter's own name counts last
            for name, layout in self.layouts.items()
            if pattern == "{}" or (layout.dim is not None and name not in parameter_slots(module))
        }


def sharding_of(module: nn.Module) -> Sharding | None:
    return module.__dict__.get("_sharding")


def known_parameters(module: Any) -> Iterator[tuple[str, Tensor, int | None]]:
    """Yield the name, tensor and sharded dimension of each parameter in the module's `Sharding`."""
    for name, layout in module._sharding.stored_layouts(module).items():
        *path, leaf = name.split(".")
        owner = module
        for child in path:
            owner = None if owner is None else child_slots(owner).get(child)
        parameter = None if owner is None else parameter_slots(owner).get(leaf)
        if parameter is not None and parameter.is_floating_point() and parameter.itemsize > 1:
            yield name, parameter, layout.dim
