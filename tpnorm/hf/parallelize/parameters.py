"""Shards a model's parameters, and gives its code the right tensor when it reads one.

Every parameter keeps its name, shape and order of rows, and is either cut as by `torch.chunk` or
replicated. From outside, `module.weight` is that parameter. While the model runs, it is a plain
tensor or a `SplitTensor` that the model's own code can compute with:

| The parameter is | The model reads | In backward |
|---|---|---|
| Sharded | A `SplitTensor` of the whole shape | Each rank gets its shard's gradient |
| Replicated, inside a split sublayer | The values, or those of this rank's heads | Summed |
| Replicated, elsewhere | The values | Averaged, so that rounding cannot part the replicas |
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.hf.parallelize.split_tensor import Split, chunk_sizes, joined
from tpnorm.parallel import checksums, comm
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Layout, Sharding
from tpnorm.parallel.optimizers import enrol
from tpnorm.parallel.parameters import as_slices, local_box, to_group_kind, to_local
from tpnorm.parallel.plain_shards import guard_state
from tpnorm.parallel.reduction import existing_stand_ins
from tpnorm.parallel.routes import Route, Share
from tpnorm.parallel.summation import Summation, new_stand_ins
from tpnorm.torch_internals import (
    direct_apply,
    intercept_parameter_reads,
    parameter_slots,
    running_backward,
    unwrap,
)


class Cut(NamedTuple):
    """The indices along `dim` that each rank computes with, as runs. Ranks may share some."""

    dim: int
    runs: tuple[tuple[range, ...], ...]

    def take(self, tensor: Tensor, rank: int, dim: int | None = None) -> Tensor:
        """Return the rank's indices of a whole tensor, along `dim` if that is given."""
        dim = self.dim if dim is None else dim
        return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in self.runs[rank]], dim)

    def width(self, rank: int) -> int:
        return sum(map(len, self.runs[rank]))


class _Depth(threading.local):
    calls = 0  # how many calls of parallelized modules this thread is in


depth = _Depth()


def is_running() -> bool:
    """Whether this is the model's own code: in a call, or in a checkpoint's recomputation."""
    return depth.calls > 0 or (torch.is_grad_enabled() and running_backward() is not None)


class _Averaged(torch.autograd.Function):
    """Makes a mean of the sum that follows in backward."""

    @staticmethod
    def forward(ctx: Any, summed: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return summed.detach()

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        return dout / ctx.ranks, None


_averaged = direct_apply(_Averaged)
_SUMMED = "_tpnorm_summed"


def for_own_tokens(tensor: Tensor, group: Group) -> Tensor:
    """Return a whole tensor for work on this rank's tokens: backward sums its gradient."""
    if not tensor.requires_grad:
        return tensor
    summed = vars(tensor).get(_SUMMED)
    return collective(tensor, group, 0, "keep", "sum") if summed is None else summed


class Activity:
    """Counts the running calls of one split sublayer. Copies of its modules share the count.

    Only within such a call do its modules work on a rank's share. Code that reaches into the
    sublayer from outside, such as a penalty on one of its weights, finds them whole.
    """

    calls = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Activity":
        return self


@dataclass
class Reader:
    """How one module's own parameters are read."""

    sharding: Sharding
    inner: dict[str, Activity] = field(default_factory=dict)  # of a split sublayer, by name
    cuts: dict[str, Cut] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)
    deltas: list[tuple[str, Tensor]] = field(default_factory=list)  # from LoRA, during a call

    def __call__(self, name: str, parameter: Tensor) -> Tensor:
        group, layout = self.sharding.group, self.sharding.layouts.get(name)
        # FSDP2 looks for its own shards when it first runs.
        if not is_running() or layout is None or self.is_fsdp_shard(parameter):
            return parameter
        if layout.dim is not None:
            split = Split(
                group, layout.shape, layout.dim, chunk_sizes(layout.shape[layout.dim], group)
            )
            weight = joined(to_local(parameter), split, layout.shape)
            weight.contents.is_weight = True
            return weight
        if name in self.inner and self.inner[name].calls:
            return self.partial(name, parameter)
        summed = self.summed(name, parameter)
        if not (summed.requires_grad and torch.is_grad_enabled()):
            return self._adapted(name, summed)
        averaged = _averaged(summed, group.size)
        vars(averaged)[_SUMMED] = summed
        return self._adapted(name, averaged)

    def is_fsdp_shard(self, parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor) and parameter.device_mesh != self.sharding.group.mesh

    def _adapted(self, name: str, values: Tensor) -> Tensor:
        return sum([delta for target, delta in self.deltas if target == name], values)

    def summed(self, name: str, parameter: Tensor) -> Tensor:
        """Return a replicated parameter's values, whose gradient backward sums."""
        if not (parameter.requires_grad and torch.is_grad_enabled()):
            return unwrap(parameter).detach()
        found, _ = existing_stand_ins(self.sharding, {name: parameter})
        if name in found:
            return found[name]
        group = self.sharding.group
        return new_stand_ins(Summation(group if group.size > 1 else None, [False]), [parameter])[0]

    def partial(self, name: str, parameter: Tensor) -> Tensor:
        """Return what this rank needs of a parameter for its share of the work."""
        cut = self.cuts.get(name)
        if self.sharding.layouts[name].dim is None:
            values = self.summed(name, parameter)
            return values if cut is None else cut.take(values, self.sharding.group.rank)
        local, route = to_local(parameter), self.routes.get(name)
        if cut is None or route is None:
            return self._adapted(name, local)
        return route(local.movedim(cut.dim, -1)).movedim(-1, cut.dim)

    def set_inner(self, name: str, activity: Activity) -> None:
        self.inner[name] = activity

    def set_cut(self, name: str, cut: Cut) -> None:
        """Note the cut. If it is not that of the shards, the rows will travel in each call."""
        self.cuts[name] = cut
        layout, group = self.sharding.layouts[name], self.sharding.group
        if layout.dim is not None:
            ranks = range(group.size)
            held = [chunk_range(layout.shape[cut.dim], group.size, rank) for rank in ranks]
            if cut.runs != tuple([(run,) for run in held]):
                before = [Share([run], len(run)) for run in held]
                after = [Share(cut.runs[rank], cut.width(rank)) for rank in ranks]
                self.routes[name] = Route(before, after, group)


def reader_of(module: nn.Module) -> Any:
    return vars(module).get("_reader")


def own_share(module: nn.Module, name: str) -> Any:
    """Return `Reader.partial` for the module's parameter, or None if it has none of that name."""
    parameter = parameter_slots(module).get(name)
    return None if parameter is None else reader_of(module).partial(name, parameter)


@torch.no_grad()
def first_ranks_part(whole: Tensor, dim: int | None, group: Group, device: torch.device) -> Tensor:
    """Return this rank's part of the first rank's values. One part at a time is on the device."""
    if dim is None:
        return comm.broadcast(whole.detach().to(device, copy=True), group)
    for rank in range(group.size):
        run = chunk_range(whole.shape[dim], group.size, rank)
        source = whole.narrow(dim, run.start, len(run))
        part = torch.empty(source.shape, dtype=whole.dtype, device=device)
        if part.numel():
            part = comm.broadcast(part.copy_(source) if group.rank == 0 else part, group)
        if rank == group.rank:
            own = part
    return own


def place(
    modules: Sequence[nn.Module], dims: dict[Tensor, int], group: Group, device: torch.device
) -> None:
    """Replace the modules' own parameters by the first rank's, cut along `dims` or replicated."""
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in modules:
        for name, parameter in parameter_slots(module).items():
            known = reader_of(module)
            if parameter is not None and (known is None or name not in known.sharding.layouts):
                owners.setdefault(parameter, []).append((module, name))
    for whole in list(owners):
        layout = Layout(tuple(whole.shape), dims.get(whole))
        local = first_ranks_part(whole, layout.dim, group, device)
        parameter = nn.Parameter(to_group_kind(local, layout, group), whole.requires_grad)
        repeats = layout.dim is not None and checksums.repeats(
            whole.detach(), layout.dim, group.size
        )
        for module, name in owners[whole]:
            sharding = adopt(module, group).sharding
            setattr(module, name, parameter)
            sharding.add(name, layout)
            sharding.repeats_itself |= repeats
            if layout.dim is not None and group.size > 1 and group.mesh is None:
                guard_state(module)


def adopt(module: nn.Module, group: Group) -> Reader:
    """Return the module's reader, after giving it one if it has none."""
    if reader_of(module) is None:
        sharding = enrol(module, group, is_layer=False)
        sharding.reduce_grad = True
        module.__dict__["_reader"] = Reader(sharding)
        intercept_parameter_reads(module, reader_of(module))
        module.register_load_state_dict_pre_hook(_cut_whole_tensors)
    return reader_of(module)


def _cut_whole_tensors(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take the unsharded model's tensors, as PEFT gives it an adapter's."""
    sharding = module._sharding
    for name, layout in sharding.layouts.items():
        given: Any = state.get(prefix + name)
        parameter = parameter_slots(module).get(name)
        is_whole = type(given) in (Tensor, nn.Parameter) and given.shape == layout.shape
        if is_whole and parameter is not None:
            box = as_slices(local_box(parameter, layout, sharding.group))
            state[prefix + name] = part = torch.empty_like(parameter)
            if unwrap(part).numel():
                unwrap(part).copy_(given.detach()[box])
