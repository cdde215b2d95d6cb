"""Tensors, DTensors, and the autograd engine that records their use."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils import _python_dispatch, _pytree
from torch.utils.checkpoint import (
    CheckpointFunction,
    _CachedTorchDispatchMode,
    _CachingTorchDispatchMode,
)


def version_of(tensor: Tensor) -> int:
    """A count that every in-place change raises. Views and `detach` share it.

    A DTensor and its local tensor count apart, and autograd watches only one. This adds the two.
    """
    local = getattr(tensor, "_local_tensor", None)
    return tensor._version if local is None else tensor._version + local._version


def set_gradient_hook(leaf: Tensor, key: str, hook: Callable[[Any], Any] | None) -> None:
    """Do what `leaf.register_hook` does, but replace or remove the hook that has this `key`.

    It also revives the tensor's hooks, which `Module.to` leaves listed but dead on a DTensor.
    """
    hooks: Any = leaf._backward_hooks or OrderedDict()
    if hook is None:
        hooks.pop(key, None)
    else:
        hooks[key] = hook
    leaf._backward_hooks = hooks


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
    """The values in `tree`'s tuples, lists and dicts, as one flat list."""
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


# Tensor subclasses

# What `matmul` and `reshape` call for a view that autograd need not know as one.
unsafe_view = torch.ops.aten._unsafe_view.default
cast_operator = torch.ops.aten._to_copy.default


def new_wrapper(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A contiguous tensor of the subclass `kind`, whose `__torch_dispatch__` has the values."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def call_without_subclass_rules(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` without any subclass's `__torch_function__`, and leave its result alone."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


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
    """An alias that shares the DTensor's `version_of`, and keeps none of its memory."""
    alias: Any = tensor.detach()
    alias._local_tensor = local = tensor._local_tensor.detach()
    local.data = local.new_empty(0)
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


def hidden_from_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """A block whose operators no `TorchDispatchMode` counts, caches or traces."""
    return _python_dispatch._disable_current_modes()


def hidden_from_selective_checkpointing() -> contextlib.AbstractContextManager[Any]:
    """A block whose operators selective checkpointing neither counts nor caches."""
    if torch._C._len_torch_dispatch_stack() and saved_tensor_hook() is not None:
        return _python_dispatch._disable_current_modes()
    return contextlib.nullcontext()


def writable(result: Tensor) -> Tensor:
    """An operator's `result`, or a copy of it, that the caller may change in place.

    It is a copy if selective checkpointing may have cached the result. The recomputation would
    take the changed values, and torch does not notice a change behind a view.
    """
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return result
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    selective = _CachingTorchDispatchMode, _CachedTorchDispatchMode
    return result.clone() if any(isinstance(mode, selective) for mode in modes) else result
