"""An `nn.Module`'s own dicts and hooks, and what torch.compile does to a module."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
import torch.fx.traceback
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrizations

# The names under which torch.compile, checkpoint_wrapper and FSDP1 keep the module that they wrap.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The dict behind the module's own parameters. Any tensor can be put in it."""
    return module._parameters


class _InterceptedSlots(dict[str, Any]):
    read: Callable[[str, Tensor], Tensor]

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return None if parameter is None else self.read(name, parameter)


def intercept_parameter_reads(module: nn.Module, read: Callable[[str, Tensor], Tensor]) -> None:
    """Make `module.weight` and the like give `read(name, parameter)`.

    `parameters()`, `state_dict()` and `parameter_slots(module).get` still give the parameter.
    """
    slots = _InterceptedSlots(module._parameters)
    slots.read = read
    module.__dict__["_parameters"] = slots


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this has a child that stands twice under both its names."""
    return module._modules


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether `state_dict` has this parameter or buffer."""
    return name not in module._non_persistent_buffers_set


def forward_hook_slots(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The dicts behind the module's own forward pre-hooks and forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hook_slots(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_pre_hooks, module._backward_hooks


def has_own_hooks(module: nn.Module) -> bool:
    """Whether this module has hooks, or a `forward` that was set on the instance."""
    hooks = *forward_hook_slots(module), *backward_hook_slots(module)
    return any([len(kind) for kind in hooks]) or "forward" in module.__dict__


def call_is_observed(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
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
    A later wrapper stands around an earlier one.
    """
    inner = module._call_impl.__func__  # type: ignore[attr-defined]

    # A method, so that a deep copy of the module gets one of its own.
    def _call_impl(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, functools.partial(inner, self), args, kwargs)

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
