"""DDP, FSDP and distributed checkpoints."""

import copy
import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

# The private classes and functions that the pickled index of a distributed checkpoint refers to.
CHECKPOINT_INDEX_NAMES = (
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.serialization._get_layout",
)

# FSDP2 sets this on each module whose parameters it has cut, and tells that module nothing else.
FSDP_MARK = "_is_fsdp_managed_module"


def _parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):  # torch 2.11 has one at most
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def syncs_gradients(unit: FSDPModule) -> bool:
    """What `set_requires_gradient_sync` and `set_requires_all_reduce` have left."""
    return all(group.reduce_grads and group.all_reduce_grads for group in _parameter_groups(unit))


def forward_dtype(unit: FSDPModule) -> Any:
    """The `param_dtype` of the unit's mixed precision policy, which may be None."""
    return unit._get_fsdp_state()._mp_policy.param_dtype


def unsynced_gradients(unit: FSDPModule) -> list[Tensor]:
    """What backward passes without that sync have left for a later one to reduce."""
    found = []
    for group in _parameter_groups(unit):
        found.append(group._partial_reduce_output)
        for parameter in group.fsdp_params:
            whole = getattr(parameter, "_unsharded_param", None)
            found += parameter.unsharded_accumulated_grad, None if whole is None else whole.grad
    # In torch 2.16, a parameter's two are the same tensor.
    return [tensor for tensor in dict.fromkeys(found) if tensor is not None]


# A function that returns the `DistributedDataParallel` whose forward is running, or None.
running_ddp: Callable[[], Any] = DistributedDataParallel._get_active_ddp_module


def is_fsdp1_view(tensor: Any) -> bool:
    """Whether this is one of the views of a flat parameter that FSDP1 gives to a forward."""
    return isinstance(tensor, Tensor) and getattr(tensor._base, "_is_flat_param", False)


def hides_parameters(module: nn.Module) -> bool:
    """Whether this is an FSDP1 unit whose parameters are flat shards just now."""
    if not isinstance(module, FullyShardedDataParallel):
        return False
    return module.training_state.name != "SUMMON_FULL_PARAMS"


_STATE_DICTS = "torch.distributed.checkpoint.state_dict"


def caller_wants_whole_state() -> bool:
    """Whether the caller will take the state dict that it asks for as the whole model's.

    FSDP1's `state_dict` does, and so do the functions of `torch.distributed.checkpoint.state_dict`
    with `full_state_dict=True`. torch tells no module of this, so only the stack shows it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        function = frame.f_code.co_name
        if function == "_verify_options" and frame.f_globals["__name__"] == _STATE_DICTS:
            return frame.f_locals["options"].full_state_dict
        unit = frame.f_locals.get("self") if function == "state_dict" else None
        if isinstance(unit, FullyShardedDataParallel):
            return unit._state_dict_type.name != "LOCAL_STATE_DICT"
    return False


def refuse_in_distributed_checkpoints(tensor: Any, refusal: Callable[..., NoReturn]) -> None:
    """Make `torch.distributed.checkpoint` call `refusal` when it saves or loads this tensor.

    It asks each value for two methods. They are set on the instance, whose type stays the same.
    """
    tensor.__getstate__ = functools.partial(copy.copy, tensor.__getstate__())  # for clean pickles
    tensor.__create_write_items__ = tensor.__create_chunk_list__ = refusal
