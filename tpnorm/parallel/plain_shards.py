"""Keeps shards from the parts of torch that would take them for replicas, or for the whole.

A DTensor says how it is split. A plain shard, as a process group gives it, looks like any tensor.
These refusals need no other rank, and come before anything is saved or averaged.
"""

import copy
import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tpnorm.parallel.group import Group, spans
from tpnorm.parallel.layout import Sharding, sharding_of
from tpnorm.torch_internals import (
    buffer_slots,
    caller_wants_whole_state,
    child_slots,
    compiled_part,
    parameter_slots,
    refuse_in_distributed_checkpoints,
    running_ddp,
    weight_norm_dim,
)

_WAYS_TO_SAVE = (
    "build the model with a DeviceMesh as tp_group, or use tpnorm.full_state_dict and "
    "tpnorm.load_full_state_dict, or torch.save each rank's state_dict to a file of its own"
)
_COPYING = ("to", "cpu", "clone", "detach", "float", "half", "bfloat16", "__deepcopy__")


def guard_state(module: nn.Module) -> None:
    """Keep torch from saving or loading the plain shards of `module` as whole tensors."""
    if "named_buffers" not in module.__dict__:
        module.register_state_dict_post_hook(_guard_state_dict)
        module.__dict__["named_buffers"] = types.MethodType(_named_buffers, module)


def _refuse_whole_state(module: nn.Module) -> None:
    if not torch.compiler.is_compiling() and caller_wants_whole_state():
        raise ValueError(
            "full_state_dict=True, like FSDP1's state_dict, would take one rank's shards of a "
            f"{type(module).__name__} for the whole: {_WAYS_TO_SAVE}"
        )


def _named_buffers(module: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """Refuse in `named_buffers`, which torch calls to get or set any model or optimizer state."""
    _refuse_whole_state(module)
    return type(module).named_buffers(module, *args, **kwargs)


def _guard_state_dict(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    _refuse_whole_state(module)
    for name, layout in module._sharding.stored_layouts(module).items():
        if layout.dim is not None and (shard := state.get(prefix + name)) is not None:
            guard = guard_parameter if isinstance(shard, nn.Parameter) else guard_shard
            guard(prefix + name, shard)


def _refuse(name: str, *args: Any) -> NoReturn:
    raise TypeError(  # the loader replaces a ValueError's message
        f"{name} is one rank's shard, which torch.distributed.checkpoint would take for the whole: "
        f"{_WAYS_TO_SAVE}"
    )


def guard_parameter(name: str, shard: Tensor) -> None:
    """Make distributed checkpoints refuse this very tensor."""
    refuse_in_distributed_checkpoints(shard, partial(_refuse, name))


def guard_shard(name: str, shard: Tensor) -> Tensor:
    """Make distributed checkpoints refuse `shard` and copies such as `cpu()` makes. Return it."""
    guard_parameter(name, shard)
    # The alias serves a temporary, as in `x.detach().cpu()`, which is gone before the call.
    source = weakref.ref(shard), Tensor.detach(shard)
    for method in _COPYING:
        if method != "detach" or type(shard) is Tensor:  # nn.Parameter detaches a DTensor
            vars(shard)[method] = partial(_guarded_copy, name, method, *source)
    return shard


def _guarded_copy(
    name: str, method: str, reference: Any, alias: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Call the tensor's own `method`, and guard the result as well."""
    shard = alias if reference() is None else reference()
    if not shard.requires_grad:
        plain = Tensor.detach(shard)
        # `deepcopy` keeps `plain` alive. Its memo would mistake the next tensor with that `id`.
        call = partial(copy.deepcopy, plain) if method == "__deepcopy__" else getattr(plain, method)
        return guard_shard(name, call(*args, **kwargs))
    for other in _COPYING:  # it now takes part in training, so its copies are autograd's business
        vars(shard).pop(other, None)
    return getattr(shard, method)(*args, **kwargs)


def _check_replicas(tool: str, replicas: list[int], group: Group, argument: str) -> None:
    """Refuse a data-parallel `tool` whose `replicas` include several ranks of the group."""
    shared = sorted(set(replicas) & set(dist.get_process_group_ranks(group.process_group)))
    if len(shared) > 1:
        raise ValueError(
            f"{tool} takes ranks {shared} for replicas, but they share a tp_group and hold "
            f"different shards: build the model again, and give {tool} the data-parallel ranks "
            f"alone, as in {argument}"
        )


@nn.modules.module.register_module_module_registration_hook
def _notice_ddp(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    """Check a model that DDP takes, before it broadcasts the weights. This is a global hook."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    replicas = dist.get_process_group_ranks(ddp.process_group)
    for path, module in model.named_modules():
        if (sharding := sharding_of(module)) is None:
            continue
        if module is model or module is compiled_part(model):
            sharding.ddp = weakref.ref(ddp)
        shards = {f"{path}.{shard}".lstrip(".") for shard in sharding.sharded}
        if sharding.group.size > 1 and shards - set(ddp.parameters_to_ignore):
            _check_replicas("DDP", replicas, sharding.group, "process_group=mesh.get_group('dp')")


def through_ddp(model: Any) -> Callable[..., Any]:
    """What a method of `model` must call to run it, since DDP reduces only after its own call."""
    ddp = None if model._sharding.ddp is None else model._sharding.ddp()
    return model if ddp is None or not torch.is_grad_enabled() or running_ddp() is not None else ddp


def guard_fsdp(module: nn.Module, sharding: Sharding) -> None:
    """Refuse an FSDP2 that leaves out `cp_group`, or has cut plain shards over their own group."""
    for parameter in parameter_slots(module).values() if sharding.cp.size > 1 else ():
        if isinstance(parameter, DTensor) and not spans(parameter, sharding.cp):
            raise ValueError(
                "FSDP2's mesh leaves out the ranks of cp_group, so it would not sum their "
                "gradients: build the model again, and shard it over mesh['cp'] or mesh['dp', 'cp']"
            )
    if sharding.group.size == 1 or sharding.group.mesh is not None:  # FSDP2 checks a mesh itself
        return
    for name in sharding.sharded:
        if isinstance(shard := parameter_slots(module).get(name), DTensor):
            replicas = shard.device_mesh.mesh.flatten().tolist()
            _check_replicas("FSDP2", replicas, sharding.group, "mesh=mesh['dp']")


def check_computed_shard(module: Any, name: str) -> None:
    """Refuse a computed shard that is no part of the weight that one process would compute."""
    start = f"{module._sharding.owner}.{name} is one rank's shard, but"
    if f"{name}_u" in buffer_slots(module):
        raise ValueError(f"{start} spectral_norm would take it for the whole matrix")
    parametrizations = child_slots(module).get("parametrizations")
    if parametrizations is None or name not in parametrizations:
        return
    for step in parametrizations[name]:
        kind, origin = type(step).__name__, type(step).__module__
        if origin == "torch.nn.utils.parametrizations":
            if weight_norm_dim(step) != module._sharding.layouts[name].dim:
                raise ValueError(f"{start} {kind.lstrip('_')} would take it for the whole matrix")
        elif origin.startswith("peft.") or _has_unknown_weights(step):
            raise ValueError(
                f"{start} its parametrization {kind} brings weights of its own, as PEFT's "
                "target_parameters does, and each rank would train other ones: wrap the layer in a "
                "module whose parameters are tpnorm's layers, or have gone through "
                "tpnorm.replicate or tpnorm.shard_parameter"
            )


def _has_unknown_weights(step: nn.Module) -> bool:
    for inner in step.modules():
        sharding = sharding_of(inner)
        known = {} if sharding is None else sharding.layouts
        for name, value in (*parameter_slots(inner).items(), *vars(inner).items()):
            if isinstance(value, Tensor) and value.requires_grad and name not in known:
                return True
    return False
