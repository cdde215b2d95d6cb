"""Unsharded views of a module's tensors, by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

from tpnorm.host_reads import can_read
from tpnorm.parallel import checksums, comm
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group, chunk_range, spans
from tpnorm.parallel.layout import Layout, Sharding, sharding_of
from tpnorm.parallel.parameters import as_slices, local_box
from tpnorm.torch_internals import (
    WRAPPED_NAMES,
    assert_on_device,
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
    sharding: Sharding | None  # None if tpnorm does not know the tensor, and takes it for whole

    @property
    def grad(self) -> Tensor | None:
        return getattr(self.tensor, "main_grad", None) if self.main_grad else self.tensor.grad


def entries(module: nn.Module, prefix: str = "") -> Iterator[Entry]:
    """Everything that `state_dict` has, named as if no wrapper stood in between."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    return _entries(module, prefix, {})


def _entries(module: nn.Module, prefix: str, known: dict[str, Any]) -> Iterator[Entry]:
    """Walk the modules. `known` passes layouts down, as `parametrize` moves weights to children."""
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
            known[prefix + name] = layout, sharding
    for name, tensor in (*parameter_slots(module).items(), *buffer_slots(module).items()):
        if tensor is None or not is_persistent(module, name):
            continue
        if prefix + name in known:
            layout, owner = known[prefix + name]
            main_grad = owner.main_grad and name == "weight"
            yield Entry(prefix + name, tensor, layout, owner.group, main_grad, owner)
        else:
            whole = Layout(tuple(tensor.shape))
            yield Entry(prefix + name, tensor, whole, Group(None), main_grad=False, sharding=None)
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


def check_unknown(found: Sequence[Entry], *, gradients: bool) -> list[Group]:
    """Refuse, on every rank, parameters that are taken for whole but differ between the ranks.

    Such a parameter may be a true replica. But it may also be a user's own shard, or a replica
    whose gradient was never summed. Returns the groups over which they were compared.
    """
    unknown = [e for e in found if e.sharding is None and isinstance(e.tensor, nn.Parameter)]
    if gradients:
        tensors = {
            f"the gradient of {e.name}": torch.zeros_like(e.tensor) if e.grad is None else e.grad
            for e in unknown
            if e.tensor.requires_grad
        }
    else:
        tensors = {e.name: e.tensor for e in unknown if e.tensor.is_floating_point()}
    on_groups = {e.group.name: e for e in found if e.group.size > 1 and tensors}.values()
    for entry in on_groups:
        group, device = entry.group, entry.tensor.device
        names = [name for name, tensor in tensors.items() if not spans(tensor, group)]
        if not names or device.type == "meta":
            continue
        own = torch.stack([checksums.checksum(tensors[name]).to(device) for name in names])
        of_all_ranks = comm.all_gather(own[None], group).wait()
        differs = checksums.differing(of_all_ranks, checksums.WEIGHT_TOLERANCE)
        problem = f"differs between the ranks of tp_group, and {checksums.UNKNOWN_SPLIT}"
        if device.type == "cuda" and not can_read(differs):
            assert_on_device(~differs.any(), f"a gradient {problem}")
        else:
            checksums.refuse(names, differs, problem)
    return [entry.group for entry in on_groups]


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
    placements = list(tensor.placements) if isinstance(tensor, DTensor) else []
    # Asked for several axes at once, torch warns of inconsistent results. So undo one cut at a
    # time, the last first. That is the last axis's, unless a strided shard says otherwise.
    is_strided = any(hasattr(placement, "split_factor") for placement in placements)
    for axis in sorted(range(len(placements)), reverse=not is_strided)[:-1]:
        placements[axis] = Replicate()
        tensor = tensor.redistribute(placements=placements)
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
    """Gather the gradients. A parameter that tpnorm does not know keeps this rank's own."""
    return {e.name: gather_whole(e.grad, e.layout, e.group) for e in gradient_entries(found)}


def load_entry(entry: Entry, whole: Tensor) -> None:
    """Copy this rank's part of an unsharded tensor into the entry's tensor."""
    layout, local = entry.layout, unwrap(entry.tensor)
    if layout.packing is not None:
        whole = layout.packing.interleave(whole).view(layout.stored_shape)
    if local.numel():
        local.copy_(whole[as_slices(local_box(entry.tensor, layout, entry.group))])
    if entry.sharding is not None and layout.dim is not None:
        entry.sharding.repeats_itself |= checksums.repeats(whole, layout.dim, entry.group.size)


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
        load_entry(entry, state[entry.name])
