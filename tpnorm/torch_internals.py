"""Every private name of torch that tpnorm relies on.

torch may change any of these without notice. `tests/test_torch_internals.py` has a test for each,
so that an upgrade fails there, by name, and not as a wrong gradient somewhere else.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch._functorch.config
import torch.distributed as dist
import torch.fx.traceback
from torch import Tensor, nn
from torch._C._distributed_c10d import AllgatherOptions, ReduceScatterOptions
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as module_globals
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations
from torch.utils import _python_dispatch, _pytree
from torch.utils.checkpoint import (
    CheckpointFunction,
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)

# Tensors


def version_of(tensor: Tensor) -> int:
    """A count that every in-place change raises. Views and `detach` share it."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if it is a view."""
    return tensor._base


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail without the host reading `condition`. It works in compiled code and in CUDA graphs."""
    torch._assert_async(condition, message)


def norms_of(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each tensor's 2-norm, in a few launches for all."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def scale_all_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def zero_all_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale)` in `dtype`, for FP8 that is contiguous along the sum."""
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree`, with `function` applied to each tensor in its tuples, lists and dicts."""
    return _pytree.tree_map_only(Tensor, function, tree)


def leaves_of(tree: Any) -> list[Any]:
    """All that `map_tensors` does not look into."""
    return _pytree.tree_leaves(tree)


def waited(tensor: Any) -> Any:
    """The result of a functional collective, once it has arrived. Other values pass through.

    Such a result waits by itself at the next torch operator, and a Triton kernel is none.
    """
    return tensor.trigger_wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def is_in_flight(tensor: Any) -> bool:
    return isinstance(tensor, AsyncCollectiveTensor)


def has_no_memory(tensor: Tensor) -> bool:
    """Whether this is a subclass that only wraps or describes tensors, with no address."""
    return hasattr(tensor, "__tensor_flatten__") or isinstance(tensor, FakeTensor)


# DTensors


def unwrap(tensor: Any) -> Any:
    """A DTensor's local tensor, outside autograd, and any other value as it is.

    It costs far less host time than `to_local`.
    """
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placement_of(tensor: Tensor) -> Any:
    """All that `place_like` needs to know of a DTensor, or None for a plain tensor."""
    return tensor._spec if isinstance(tensor, DTensor) else None


def place_like(local: Tensor, placement: Any) -> DTensor:
    """A DTensor around `local`, outside autograd and without `from_local`'s host time."""
    return DTensor(local, placement, requires_grad=False)


def version_watcher(tensor: DTensor) -> Tensor:
    """An alias that shares the DTensor's version, and keeps none of its memory."""
    alias = tensor.detach()
    delattr(alias, "_local_tensor")
    return alias


# Autograd


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less the microseconds of Python that serve `torch.func`."""
    return super(torch.autograd.Function, function).apply


def as_function_output(tensor: Tensor) -> Tensor:
    """What an autograd function's forward should return for `tensor`.

    In eager code that is no view, since autograd forbids in-place changes to such an output. In
    compiled code it is a copy, which the compiler drops again: torch 2.11 gives a gradient of zero
    to an output that an in-place operator or a collective's wait has returned.
    """
    if torch.compiler.is_compiling():
        return tensor.clone()
    return tensor if tensor._base is None else tensor.detach()


def transforms_are_active() -> bool:
    """Whether one of `torch.func`'s transforms, or forward-mode AD, is running."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def running_backward() -> int | None:
    """The id of the backward pass that this code runs in. A nested pass has an id of its own."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def backward_will_run(node: Any) -> bool:
    """Whether `node` is part of the running backward pass, which may have run it already."""
    return torch._C._will_engine_execute_node(node)


def creation_order(node: Any) -> int:
    """A number that rises with each autograd node that a thread makes."""
    return node._sequence_nr()


def next_creation_order() -> int:
    """The `creation_order` of the next node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def wrap_reentrant_recompute(node: Any, wrapper: Callable[..., Any]) -> None:
    """If `node` is a reentrant checkpoint's, make it recompute by `wrapper(function, *inputs)`."""
    if isinstance(node, CheckpointFunction._backward_cls):
        node.run_function = functools.partial(wrapper, node.run_function)


def saved_tensor_hook() -> Any:
    """What packs saved tensors just now, as non-reentrant checkpointing does, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def hidden_from_selective_checkpointing() -> contextlib.AbstractContextManager[Any]:
    """A block whose operators selective checkpointing neither counts nor caches."""
    if torch._C._len_torch_dispatch_stack() and saved_tensor_hook() is not None:
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


def writable(result: Tensor) -> Tensor:
    """An operator's `result` to change in place, or a copy if selective checkpointing may have
    cached it. Recomputing would take the changed values, and torch misses that behind a view."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return result
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    selective = _CachingTorchDispatchMode, _CachedTorchDispatchMode
    return result.clone() if any(isinstance(mode, selective) for mode in modes) else result


# torch.compile


@torch.compiler.assume_constant_result
def compiler_may_recompute_anything() -> bool:
    """Whether the code being traced has an activation memory budget below 1."""
    annotations = torch.fx.traceback.get_current_meta().get("custom", {})
    of_region = annotations.get(getattr(torch.fx.traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None))
    return (
        torch._functorch.config.activation_memory_budget if of_region is None else of_region
    ) < 1


def compiled_part(module: nn.Module) -> nn.Module | None:
    """The module that torch.compile traces when this one is called, hooks included, or None."""
    if module._compiled_call_impl is not None:
        return module
    return module._modules.get("_orig_mod")


def has_compiled_forward(module: nn.Module) -> bool:
    """Whether someone has set `module.forward` to a compiled function, or to a partial of one."""
    forward = module.__dict__.get("forward")
    parts = (forward.func, *forward.args) if isinstance(forward, functools.partial) else (forward,)
    return any(hasattr(part, "_torchdynamo_orig_callable") for part in parts)


# Modules

# The names under which torch.compile, checkpoint_wrapper and FSDP1 keep the module that they wrap.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The dict behind the module's own parameters. Any tensor can be put in it."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this has a child that stands twice under both its names."""
    return module._modules


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether `state_dict` has this parameter or buffer."""
    return name not in module._non_persistent_buffers_set


def has_own_hooks(module: nn.Module) -> bool:
    """Whether this module has hooks, or a `forward` that was set on the instance."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    )


def call_is_observed(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return bool(
        has_own_hooks(module)
        or module._compiled_call_impl is not None
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_pre_hooks
        or module_globals._global_backward_hooks
    )


def weight_norm_dim(parametrization: nn.Module) -> int | None:
    """The dimension that torch's `weight_norm` keeps apart, or None for another parametrization."""
    return (
        parametrization.dim if isinstance(parametrization, parametrizations._WeightNorm) else None
    )


def move_pre_hook_to_end(module: nn.Module, hook: Callable[..., Any]) -> None:
    hooks = module._forward_pre_hooks
    for key in [key for key, found in hooks.items() if found is hook]:
        hooks[key] = hooks.pop(key)


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make `wrapper(module, call, args, kwargs)` stand around the module's hooks and forward.

    It must go on with `call(*args, **kwargs)`. Unlike a hook, it can see a `KeyboardInterrupt`.
    """

    # A method, so that a deep copy of the module gets one of its own.
    def _call_impl(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, functools.partial(type(self)._call_impl, self), args, kwargs)

    module.__dict__["_call_impl"] = types.MethodType(_call_impl, module)
    compiled = module._compiled_call_impl
    if compiled is not None:  # `module.compile()` has taken the old method
        module._compiled_call_impl = lambda *args, **kwargs: wrapper(module, compiled, args, kwargs)


class NoticesConversion(nn.Module):
    """A module that is told when `to`, `cuda`, `to_empty` or the like has gone over it."""

    def _converted(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._converted()
        return self


# DDP, FSDP and distributed checkpoints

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


def unsynced_gradients(unit: FSDPModule) -> list[Tensor]:
    """What backward passes without that sync have left for a later one to reduce."""
    found = []
    for group in _parameter_groups(unit):
        found.append(group._partial_reduce_output)
        for parameter in group.fsdp_params:
            whole = getattr(parameter, "_unsharded_param", None)
            found += parameter.unsharded_accumulated_grad, None if whole is None else whole.grad
    return [tensor for tensor in found if tensor is not None]


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def is_fsdp1_view(tensor: Any) -> bool:
    """Whether this is one of the views of a flat parameter that FSDP1 gives to a forward."""
    return isinstance(tensor, Tensor) and getattr(tensor._base, "_is_flat_param", False)


def hides_parameters(module: nn.Module) -> bool:
    """Whether this is an FSDP1 unit whose parameters are flat shards just now."""
    if not isinstance(module, FullyShardedDataParallel):
        return False
    return module.training_state.name != "SUMMON_FULL_PARAMS"


def _caller_frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller_wants_whole_state() -> bool:
    """Whether a function of `torch.distributed.checkpoint.state_dict` with `full_state_dict=True`
    is calling. torch passes that option to no module, so only the stack shows it.
    """
    return any(
        frame.f_locals["options"].full_state_dict
        for frame in _caller_frames()
        if frame.f_code.co_name == "_verify_options"
        and frame.f_globals["__name__"] == "torch.distributed.checkpoint.state_dict"
    )


def caller_is_fsdp1_state_dict() -> bool:
    """Whether FSDP1 is making a state dict that it will take for the whole model's."""
    for frame in _caller_frames():
        unit = frame.f_locals.get("self") if frame.f_code.co_name == "state_dict" else None
        if isinstance(unit, FullyShardedDataParallel):
            return unit._state_dict_type.name != "LOCAL_STATE_DICT"
    return False


def refuse_in_distributed_checkpoints(tensor: Any, refusal: Callable[..., NoReturn]) -> None:
    """Make `torch.distributed.checkpoint` call `refusal` when it saves or loads this tensor.

    It asks each value for two methods. They are set on the instance, whose type stays the same.
    """
    tensor.__getstate__ = functools.partial(copy.copy, tensor.__getstate__())  # for clean pickles
    tensor.__create_write_items__ = tensor.__create_chunk_list__ = refusal


# Collectives

# The traceable collectives, which compiled code needs.
functional_collectives = torch.ops._c10d_functional

# The two collectives of every layer call the group directly: torch.distributed's wrappers take more
# host time than the launch. torch 2.13 renamed the methods.
_RENAMED = hasattr(dist.ProcessGroup, "all_gather_single")
_GATHER = "all_gather_single" if _RENAMED else "_allgather_base"
_SCATTER = "reduce_scatter_single" if _RENAMED else "_reduce_scatter_base"


@functools.cache
def _collective_options(kind: Any, background: bool) -> Any:
    options = kind()
    options.asyncOp = background
    return options


def start_all_gather(group: dist.ProcessGroup, out: Tensor, x: Tensor, background: bool) -> Any:
    return getattr(group, _GATHER)(out, x, _collective_options(AllgatherOptions, background))


def start_reduce_scatter(group: dist.ProcessGroup, out: Tensor, x: Tensor, background: bool) -> Any:
    return getattr(group, _SCATTER)(out, x, _collective_options(ReduceScatterOptions, background))


@functools.cache  # so that each callback is added once
def before_groups_shut_down(callback: Callable[[], None]) -> None:
    """Have `destroy_process_group` call `callback` before it ends a group. torch has no hook."""
    shutdown = dist.ProcessGroup.shutdown

    def call_then_shut_down(group: dist.ProcessGroup) -> None:
        callback()
        shutdown(group)

    dist.ProcessGroup.shutdown = call_then_shut_down  # type: ignore[method-assign, assignment]


def group_named(name: str) -> dist.ProcessGroup:
    return _resolve_process_group(name)  # type: ignore[arg-type]


def _group_among(arguments: Any) -> str | None:
    for argument in arguments:
        if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in str(argument._type()):
            return dist.ProcessGroup.unbox(argument).group_name
        if isinstance(argument, dist.ProcessGroup):
            return argument.group_name
    return next((name for name in reversed(arguments) if isinstance(name, str)), None)


class Collective(NamedTuple):
    operator: str
    group_name: str
    tensors: list[Tensor]  # of the operator's first argument
    root: int | None  # of a broadcast, a reduce, a gather or a scatter
    all_to_all_bytes: tuple[list[int], list[int]] | None  # to each rank, and from each


def _all_to_all_bytes(named: dict[str, Any], ranks: int) -> tuple[list[int], list[int]]:
    if "input_tensors" in named:
        sent, received = named["input_tensors"], named["output_tensors"]
        return [piece.nbytes for piece in sent], [piece.nbytes for piece in received]

    def pieces(tensor: Tensor, rows: list[int]) -> list[int]:
        row_bytes = tensor.shape[1:].numel() * tensor.itemsize
        return [count * row_bytes for count in rows or [len(tensor) // ranks] * ranks]

    output = named.get("output", named["input"])  # a functional collective allocates its own
    sent = pieces(named["input"], named["input_split_sizes"])
    return sent, pieces(output, named["output_split_sizes"])


def _describe_collective(operator: Any, arguments: tuple[Any, ...], group_name: str) -> Collective:
    names = [argument.name for argument in operator._schema.arguments]
    named = dict(zip(names, arguments, strict=False))
    is_all_to_all = "alltoall" in operator._opname.replace("_", "")
    ranks = group_named(group_name).size() if is_all_to_all else 0
    return Collective(
        operator=operator._opname,
        group_name=group_name,
        tensors=[leaf for leaf in leaves_of(arguments[0]) if isinstance(leaf, Tensor)],
        root=named.get("root_rank", named.get("src")),
        all_to_all_bytes=_all_to_all_bytes(named, ranks) if is_all_to_all else None,
    )


class BeforeCollectives(_python_dispatch.TorchDispatchMode):
    """A block that calls `callback` ahead of each collective: in backward, in DTensors and in
    compiled code too, which it leaves compiled."""

    supports_higher_order_operators = True

    def __init__(self, callback: Callable[[Collective], None]) -> None:
        super().__init__()
        self._callback = callback

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor | AsyncCollectiveTensor) for kind in types):
            return NotImplemented  # it comes back as operators on plain tensors
        if func.namespace in ("c10d", "_c10d_functional") and (group := _group_among(args)):
            self._callback(_describe_collective(func, args, group))
        return func(*args, **(kwargs or {}))


def devices_served(group: dist.ProcessGroup) -> set[str]:
    """The types of device, such as "cuda", for which the group has a backend."""
    return {device.type for device in group._device_types}


def backend_for(group: dist.ProcessGroup, device_type: str) -> str | None:
    """The backend's name, also where `dist.get_backend` says "undefined"."""
    if device_type not in devices_served(group):
        return None
    return group._get_backend(torch.device(device_type)).name()


class _SymmetricMemoryOperators(NamedTuple):
    fused_all_gather_matmul: Callable[..., Any]
    fused_matmul_reduce_scatter: Callable[..., Any]
    all_gather: Callable[..., Any]  # these two run on the copy engines, until `wait_tensor`
    reduce_scatter: Callable[..., Any]


def symmetric_memory_operators() -> _SymmetricMemoryOperators:
    """Collectives through the ranks' symmetric memory. The import registers them."""
    if not torch.compiler.is_compiling():
        importlib.import_module("torch.distributed._symmetric_memory")
    operators = torch.ops.symm_mem
    return _SymmetricMemoryOperators(
        operators.fused_all_gather_matmul,
        operators.fused_matmul_reduce_scatter,
        operators._low_contention_all_gather,
        operators._low_contention_reduce_scatter,
    )


_workspaces: dict[int, Tensor] = {}


def reserve_symmetric_workspace(group_name: str, nbytes: int) -> None:
    """Grow the buffer that those operators share, and keep it for good.

    torch would free it to make a larger one, though a CUDA graph may still use it. Sizes are powers
    of two, so all that are kept take less than the newest.
    """
    symmetric = importlib.import_module("torch.distributed._symmetric_memory")
    in_use = symmetric._group_name_to_workspace_tensor
    if in_use.get(group_name) is None or in_use[group_name].nbytes < nbytes:
        with _alone_on_the_gpus(group_name):
            symmetric.get_symm_mem_workspace(group_name, 1 << (nbytes - 1).bit_length())
    _workspaces[id(in_use[group_name])] = in_use[group_name]


@contextlib.contextmanager
def _alone_on_the_gpus(group_name: str) -> Iterator[None]:
    """torch 2.11 sets up symmetric memory on the default stream, whichever is current.

    It puts the peers' addresses into memory that the current stream has freed, but whose kernels
    may not have run yet. And a peer could signal before the signals are zeroed.
    """
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("overlap=True must run once at this size before a CUDA graph's capture")
    torch.cuda.synchronize()
    yield
    torch.cuda.synchronize()
    dist.barrier(group_named(group_name), device_ids=[torch.cuda.current_device()])


# CUDA


def advance_captured_offset(generator: torch.Generator, step: int) -> int:
    """During a graph's capture, add to the offset from where each replay starts, and return it.

    `get_offset` refuses a capture, but the generator's state then holds this offset after its seed.
    """
    state = generator.get_state()
    seed_and_offset = state.view(torch.int64)
    seed_and_offset[1] += step
    generator.set_state(state)
    return int(seed_and_offset[1])


# These save the microseconds of `torch.cuda`'s wrappers. A CPU build of torch has neither.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
