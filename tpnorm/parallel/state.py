"""Unsharded views of a module's tensors, by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

from tpnorm.parallel import comm
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Layout, sharding_of
from tpnorm.parallel.parameters import as_slices, local_box
from tpnorm.parallel.unknown import check_same_on_every_rank
from tpnorm.torch_internals import (
    WRAPPED_NAMES,
    buffer_slots,
    child_slots,
    hides_parameters,
    is_persistent,
    parameter_slots,
    place_like,
    placement_of,
    unwrap,
)


class Entry(NamedTuple):
    """A parameter or buffer, and how it is split."""

    name: str
    tensor: Tensor
    layout: Layout
    group: Group
    main_grad: bool
    known: bool = True  # or else it is only taken for whole

    @property
    def grad(self) -> Tensor | None:
        return getattr(self.tensor, "main_grad", None) if self.main_grad else self.tensor.grad


def entries(module: nn.Module, prefix: str = "") -> Iterator[Entry]:
    """Everything that `state_dict` has, named as if no wrapper stood in between."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    return _entries(module, prefix, {})


def _entries(
    module: nn.Module, prefix: str, known: dict[str, tuple[Layout, Group]]
) -> Iterator[Entry]:
    """`known` collects layouts by name, since a module's may be those of its children's tensors."""
    if isinstance(module, FSDPModule):
        module.reshard()  # a forward with no backward leaves temporary copies in its place
    if hides_parameters(module):
        raise ValueError(
            "module has an FSDP1 unit, whose parameters are flat shards: use FSDP2, or make this "
            "call inside FullyShardedDataParallel.summon_full_params(module, with_grads=True)"
        )
    sharding = sharding_of(module)
    if sharding is not None:
        for name, layout in sharding.stored_layouts(module).items():
            known[prefix + name] = layout, sharding.group
    for name, tensor in (*parameter_slots(module).items(), *buffer_slots(module).items()):
        if tensor is None or not is_persistent(module, name):
            continue
        if prefix + name in known:
            main_grad = sharding is not None and sharding.main_grad and name == "weight"
            yield Entry(prefix + name, tensor, *known[prefix + name], main_grad)
        else:
            whole = Layout(tuple(tensor.shape))
            yield Entry(prefix + name, tensor, whole, Group(None), main_grad=False, known=False)
    for name, child in child_slots(module).items():
        if child is not None:
            wrapper = name in WRAPPED_NAMES or isinstance(module, DistributedDataParallel)
            yield from _entries(child, prefix if wrapper else f"{prefix}{name}.", known)


class LocalShard(NamedTuple):
    """`to_local(tensor)` is the box at `offsets` of a whole of `whole_shape`."""

    name: str
    tensor: Tensor
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]


def local_shards(module: nn.Module) -> list[LocalShard]:
    """Where this rank's parameters and buffers lie in the whole ones. It does not communicate.

    The wholes are the same at every group size, with any kind of group, and under FSDP2. A packed
    weight's has three dimensions, as it is stored.
    """
    shards = []
    for entry in entries(module):
        box = local_box(entry.tensor, entry.layout, entry.group)
        offsets = tuple(span.start for span in box)
        shards.append(LocalShard(entry.name, entry.tensor, entry.layout.stored_shape, offsets))
    return shards


def tensor_parallel_groups(found: Sequence[Entry]) -> list[tuple[Group, torch.device]]:
    """The groups of more than one rank that these are on, each with the device of its tensors."""
    groups = {e.group.name: (e.group, e.tensor.device) for e in found if e.group.size > 1}
    return list(groups.values())


def check_unknown(found: Sequence[Entry], *, gradients: bool) -> list[Group]:
    """Refuse, on every rank, parameters that are taken for whole but differ between the ranks.

    Returns the groups over which they were compared.
    """
    unknown = [e for e in found if not e.known and isinstance(e.tensor, nn.Parameter)]
    if gradients:
        tensors = {
            f"the gradient of {e.name}": torch.zeros_like(e.tensor) if e.grad is None else e.grad
            for e in unknown
            if e.tensor.requires_grad
        }
    else:
        tensors = {entry.name: entry.tensor for entry in unknown}
    groups = tensor_parallel_groups(found) if tensors else []
    for group, device in groups:
        check_same_on_every_rank(tensors, group, device)
    return [group for group, _ in groups]


def gradient_entries(found: Iterable[Entry]) -> list[Entry]:
    """The parameters that have a gradient, tied ones once."""
    unique: dict[Tensor, Entry] = {}
    for entry in found:
        if isinstance(entry.tensor, nn.Parameter) and entry.grad is not None:
            unique.setdefault(entry.tensor, entry)
    for weight, entry in unique.items():
        # A use outside its layer, as in linear_cross_entropy, leaves a part of the gradient here.
        if entry.main_grad and weight.grad is not None:
            if not getattr(weight, "grad_added_to_main_grad", False):
                unwrap(entry.grad).add_(unwrap(weight.grad))
            weight.grad = None
    return list(unique.values())


@torch.no_grad()
def gather_whole(tensor: Any, layout: Layout, group: Group) -> Tensor:
    """A new, unsharded copy of a parameter or of its gradient."""
    on_mesh = isinstance(tensor, DTensor) and group.mesh is not None
    if isinstance(tensor, DTensor) and not unwrap(tensor).numel():
        # FSDP2 gives its part of a shard with no columns no rows either.
        shape = [len(span) for span in local_box(tensor, layout, group)]
        tensor = place_like(unwrap(tensor).new_empty(shape), placement_of(tensor))
    for done in range(1, tensor.device_mesh.ndim if isinstance(tensor, DTensor) else 0):
        # An axis at a time: asked for several at once, torch warns of inconsistent results.
        tensor = tensor.redistribute(placements=[Replicate()] * done + [*tensor.placements[done:]])
    whole = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
    if layout.dim is not None and group.size > 1 and not on_mesh:
        size = layout.stored_shape[layout.dim]
        most = len(chunk_range(size, group.size, 0))
        shape = [most if dim == layout.dim else have for dim, have in enumerate(whole.shape)]
        whole = pad_end(whole, layout.dim, most) if whole.numel() else whole.new_zeros(shape)
        whole = comm.all_gather(whole, group, layout.dim).wait().narrow(layout.dim, 0, size)
    if layout.packing is not None:
        return layout.packing.separate(whole.reshape(layout.shape))
    return whole.clone(memory_format=torch.contiguous_format)


def full_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Unsharded copies of the parameters and buffers, on every rank. All ranks must call it.

    Linear weights have `nn.Linear`'s 2-D layout, with packed parts one after the other.
    """
    found = list(entries(module))
    check_unknown(found, gradients=False)
    return {e.name: gather_whole(e.tensor, e.layout, e.group) for e in found}


def full_grads(module: nn.Module) -> dict[str, Tensor]:
    """Like `full_state_dict`, for the gradients of the parameters that have one."""
    found = list(entries(module))
    check_unknown(found, gradients=True)
    return gather_grads(found)


def gather_grads(found: Iterable[Entry]) -> dict[str, Tensor]:
    """`full_grads`, with this rank's own gradient for a parameter that tpnorm does not know of."""
    return {e.name: gather_whole(e.grad, e.layout, e.group) for e in gradient_entries(found)}


def _local_part(entry: Entry, whole: Tensor) -> Tensor:
    layout = entry.layout
    if layout.packing is not None:
        whole = layout.packing.interleave(whole).view(layout.stored_shape)
    return whole[as_slices(local_box(entry.tensor, layout, entry.group))]


@torch.no_grad()
def load_full_state_dict(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Copy this rank's slices out of unsharded tensors. If anything is wrong, nothing is copied."""
    targets = list(entries(module))
    if not isinstance(state, Mapping):
        raise TypeError(f"state must map names to tensors, got {type(state).__name__}")
    given = {entry.tensor for entry in targets if entry.name in state}  # a tied one needs one name
    missing = [entry.name for entry in targets if entry.tensor not in given]
    unexpected = sorted(set(state) - {entry.name for entry in targets})
    if missing or unexpected:
        raise ValueError(
            f"state does not fit: missing keys {missing}, unexpected keys {unexpected}"
        )
    targets = [entry for entry in targets if entry.name in state]
    for entry in targets:
        value, label = state[entry.name], f"state[{entry.name!r}]"
        if not isinstance(value, Tensor) or isinstance(value, DTensor) or value.is_meta:
            raise TypeError(f"{label} must be a plain tensor with data, got {type(value).__name__}")
        if value.is_floating_point() != entry.tensor.is_floating_point():
            raise TypeError(f"{label} is {value.dtype}, but the module's is {entry.tensor.dtype}")
        if value.shape != entry.layout.shape:
            raise ValueError(
                f"{label} must have shape {entry.layout.shape}, got {tuple(value.shape)}"
            )
        if entry.tensor.is_meta:
            raise ValueError(f"module's {entry.name} is on the meta device: call to_empty first")
    for entry in targets:
        if unwrap(entry.tensor).numel():
            unwrap(entry.tensor).copy_(_local_part(entry, state[entry.name]))
