"""What happens as a call enters and leaves a parallelized model, or any part of it."""

import functools
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpnorm.hf.parallelize.packing import Leaks, refuse_leaks
from tpnorm.hf.parallelize.parameters import depth, is_running
from tpnorm.hf.parallelize.split_tensor import SplitTensor, from_own_tokens, own_tokens, whole
from tpnorm.host_reads import can_read
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.guard import guard_forward
from tpnorm.torch_internals import wrap_call


def watch_calls(module: nn.Module) -> None:
    """Make the module's calls count as the model's own code, and give outside callers wholes."""
    if "_is_watched" not in vars(module):
        module.__dict__["_is_watched"] = True
        wrap_call(module, _call)


class _Model(NamedTuple):
    forward: Callable[..., Any]
    last_layer: nn.Module | None  # None for a model that takes no text, such as a vision tower
    leaks: Leaks


def watch_model(model: Any, last_layer: nn.Module | None, leaks: Leaks) -> None:
    """`watch_calls` for the model or its backbone, whose `forward` PEFT calls directly."""
    model.__dict__["_watched"] = _Model(model.forward, last_layer, leaks)

    @functools.wraps(getattr(model.forward, "__func__", type(model).forward))
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _uncompiled(forward, self, *args, **kwargs)
        own_forward, last_layer, leaks = self._watched
        if not is_running():
            if last_layer is not None:
                refuse_leaks(self, leaks, args, kwargs)
            guard_forward(self)
            if self.training:
                share_random_state(self)
        is_checkpointed = last_layer is not None and hasattr(last_layer.forward, "is_checkpointed")
        if is_checkpointed and torch.is_grad_enabled():  # a recomputation would write to it again
            if kwargs.get("past_key_values") is not None:
                raise ValueError("after checkpoint_layers, past_key_values needs torch.no_grad()")
            kwargs["use_cache"] = False
        return _call(self, own_forward, args, kwargs)

    model.forward = types.MethodType(forward, model)


def for_checkpoint(group: Group, forward: Callable[..., Any], args: Any) -> tuple[Any, Any]:
    """Return a layer's forward and arguments with this rank's tokens as a plain first argument."""
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return forward, args
    leading = args[0].shape[:-1]

    def from_plain(local: Tensor, /, *others: Any, **kwargs: Any) -> Any:
        return forward(from_own_tokens(local, leading, group), *others, **kwargs)

    return from_plain, (own_tokens(args[0], group), *args[1:])


def _call(module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _uncompiled(_call, module, call, args, kwargs)
    is_outermost = not is_running()
    depth.calls += 1
    try:
        output = call(*args, **kwargs)
    finally:
        depth.calls -= 1
    return _gathered(output, {}) if is_outermost else output


@torch.compiler.disable  # the compiler would read the parameters past their `Reader`
def _uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    warnings.warn("torch.compile leaves a parallelized model uncompiled", stacklevel=1)
    return function(*args, **kwargs)


def _gathered(value: Any, done: dict[int, Any]) -> Any:
    """Return a module's output with plain tensors in place of its `SplitTensor`s."""
    if isinstance(value, SplitTensor) and not value.contents.may_leave_model:
        if id(value) not in done:
            done[id(value)] = value, whole(value)
        return done[id(value)][1]
    if isinstance(value, dict):
        for key, entry in list(value.items()):
            if (plain := _gathered(entry, done)) is not entry:
                value[key] = plain
    elif isinstance(value, tuple | list):
        entries = [_gathered(entry, done) for entry in value]
        if any([new is not old for new, old in zip(entries, value, strict=True)]):
            return getattr(value, "_make", type(value))(entries)
    return value


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def share_random_state(model: Any) -> None:
    """Give all ranks the first one's random state, since they repeat each other's random draws."""
    group, device = model._sharding.group, next(model.parameters()).device
    if group.size > 1 and can_read(torch.empty(0, device=device)):
        states = [generator.get_state() for generator in _generators(device)]
        shared = comm.broadcast(torch.cat(states).to(device), group).cpu()
        for generator, state in zip(
            _generators(device), shared.split(list(map(len, states))), strict=True
        ):
            generator.set_state(state.clone())


@contextmanager
def own_random_state(group: Group, device: torch.device) -> Iterator[None]:
    """A block in which each rank draws other numbers, for dropout on its own heads or features."""
    seed = int(torch.randint(2**62, (), device="cpu")) + group.rank
    states = {generator: generator.get_state() for generator in _generators(device)}
    try:
        for generator in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


def sample_together(model: Any) -> None:
    """Make the model's `generate` draw the same tokens on every rank."""
    original = type(model).generate

    @functools.wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        share_random_state(self)
        return original(self, *args, **kwargs)

    model.generate = types.MethodType(generate, model)
