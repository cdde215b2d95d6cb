"""Adopts a user's own module as a replica among sharded tokens."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tpnorm.parallel import comm, debug
from tpnorm.parallel.group import Group, TPGroup, as_group
from tpnorm.parallel.layout import Layout, Sharding, sharding_of
from tpnorm.parallel.parameters import to_group_kind, unwrap
from tpnorm.parallel.reduction import stand_ins

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@torch.no_grad()
def _synchronise(module: Any, group: Group) -> None:
    """Give the module's own tensors the first rank's values."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and not (local := unwrap(tensor)).is_meta:
            debug.check_equal_shards(f"{type(module).__name__}.{name}", local, group)
            local.copy_(comm.broadcast(local.detach(), group))


class _ResetTogether:
    """A module's `reset_parameters`, after which the replicas agree again."""

    def __init__(self, module: Any, group: Group) -> None:
        self.module, self.group = module, group

    def __call__(self) -> None:
        type(self.module).reset_parameters(self.module)
        for inner in _adopted(self.module):
            _synchronise(inner, self.group)


def _adopted(module: nn.Module) -> list[Any]:
    """The adopted modules from here down to any nested FSDP2 unit, which is still sharded."""
    sharding = sharding_of(module)
    found = [module] if sharding is not None and not sharding.takes_float32 else []
    for child in module.children():
        if not isinstance(child, FSDPModule):
            found += _adopted(child)
    return found


def swap_in(module: Any, args: Any) -> None:
    """Put stand-ins where the module, and any forward that reaches into a child, will look."""
    swapped: list[tuple[Any, dict[str, Tensor]]] = []
    module._swapped.append(swapped)
    for inner in _adopted(module):
        names = inner._sharding.replicated
        if names and inner._originals is None:
            originals = {name: inner._parameters[name] for name in names}
            inner._parameters.update(stand_ins(inner))
            inner.__dict__["_originals"] = originals
            swapped.append((inner, originals))


def _swap_out(module: Any, args: Any, output: Any) -> None:
    if module._swapped:  # an earlier hook may have raised before the swap
        for inner, originals in module._swapped.pop():
            inner._parameters.update(originals)
            inner.__dict__["_originals"] = None


def _on_mesh(parameter: nn.Parameter, group: Group) -> nn.Parameter:
    """The old parameter remembers its DTensor, so that modules that shared it still do."""
    known = parameter.__dict__.get("_replica")
    if known is None or known.device_mesh != group.mesh:
        whole = to_group_kind(parameter.detach(), Layout(tuple(parameter.shape)), group)
        known = parameter.__dict__["_replica"] = nn.Parameter(whole, parameter.requires_grad)
    return known


def _check_adoptable(module: nn.Module, group: Group) -> None:
    if getattr(module, "sparse", False) is True:
        raise ValueError(
            f"module has a {type(module).__name__} with sparse=True: use dense gradients"
        )
    served = {device.type for device in group.process_group._device_types}
    served = served if group.mesh is None else {group.mesh.device_type}
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, DTensor) and parameter.device_mesh != group.mesh:
            raise ValueError(f"module's {name} is a DTensor: call replicate before FSDP2")
        if not parameter.is_meta and parameter.device.type not in served:
            raise ValueError(
                f"module's {name} is on {parameter.device}, but tp_group serves {sorted(served)}"
            )


def replicate(module: ModuleT, tp_group: TPGroup, *, reduce_grad: bool = True) -> ModuleT:
    """Make a user's module safe among sharded tokens, in place, and return it.

    Its parameters and buffers get the first rank's values, and its parameters become the group's
    kind. With `reduce_grad`, the gradients from calls of the module are summed over the group in
    backward; pass False where every rank gives it the same input and the whole gradient. tpnorm's
    own layers inside it, and modules adopted before, are left as they are.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    group = as_group(tp_group)
    if group.process_group is None:
        return module
    fresh: list[Any] = [inner for inner in module.modules() if sharding_of(inner) is None]
    for inner in fresh:
        _check_adoptable(inner, group)
    for inner in fresh:
        sharding = Sharding(group)
        sharding.reduce_grad, sharding.takes_float32 = reduce_grad, False
        for name, parameter in list(inner._parameters.items()):
            if parameter is not None:
                if group.mesh is not None and not isinstance(parameter, DTensor):
                    setattr(inner, name, _on_mesh(parameter, group))
                sharding.layouts[name] = Layout(tuple(parameter.shape))
                sharding.replicated.append(name)
        _synchronise(inner, group)
        inner.__dict__.update(_sharding=sharding, _swapped=[], _originals=None)
        inner.register_forward_pre_hook(swap_in, prepend="_coalescing" not in inner.__dict__)
        inner.register_forward_hook(_swap_out, always_call=True)
        if hasattr(type(inner), "reset_parameters"):
            inner.__dict__["reset_parameters"] = _ResetTogether(inner, group)
    return module
