"""An optimizer's state dict as one process would have it, so that a run resumes at any size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpnorm.parallel.state import Entry, entries, gather_whole, load_entry


def _tensor_slots(
    model: nn.Module, optimizer: Optimizer, state_dict: dict[str, Any]
) -> Iterator[tuple[Entry, dict[str, Any], str]]:
    """Yield a parameter, its state in `state_dict`, and a key, for each tensor but step counts.

    Each parameter's state is replaced with a shallow copy first, which the caller may change.
    """
    by_parameter = {entry.tensor: entry for entry in entries(model)}
    parameters = [p for options in optimizer.param_groups for p in options["params"]]
    numbers = [number for options in state_dict["param_groups"] for number in options["params"]]
    if len(numbers) != len(parameters):
        raise ValueError(
            f"the saved optimizer has {len(numbers)} parameters, but this one {len(parameters)}"
        )
    for number, parameter in zip(numbers, parameters, strict=True):
        if number in state_dict["state"] and parameter in by_parameter:
            state = state_dict["state"][number] = dict(state_dict["state"][number])
            for key, value in state.items():
                if isinstance(value, Tensor) and key != "step":
                    yield by_parameter[parameter], state, key


def _is_whole(entry: Entry) -> bool:
    is_plain_shard = entry.layout.dim is not None and entry.group.size > 1
    return not (is_plain_shard or isinstance(entry.tensor, DTensor) or entry.layout.packing)


def _is_elementwise(entry: Entry, key: str, value: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether `value` is split as its parameter is. It raises if `value` cannot be split at all."""
    if _is_whole(entry) or (value.dim() == 0 and shape and not isinstance(value, DTensor)):
        return False
    if value.shape != shape or not value.is_floating_point():
        raise ValueError(
            f"the optimizer's {key!r} for {entry.name} is not one float for each element, so it "
            "has no unsharded form: use an optimizer such as AdamW, or set save_only_model=True"
        )
    return True


def gather_state(model: nn.Module, optimizer: Optimizer, *, keep: bool) -> dict[str, Any]:
    """Return the unsharded state dict, on the CPU of the ranks that `keep` it. All must call it."""
    state_dict = optimizer.state_dict()
    for entry, state, key in _tensor_slots(model, optimizer, state_dict):
        if _is_elementwise(entry, key, state[key], entry.tensor.shape):
            whole = gather_whole(state[key], entry.layout, entry.group)
            state[key] = whole.cpu() if keep else None
    return state_dict


@torch.no_grad()
def load_state(model: nn.Module, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load this rank's part of an unsharded state dict."""
    for entry, state, key in _tensor_slots(model, optimizer, state_dict):
        whole = state[key]
        if _is_elementwise(entry, key, whole, entry.layout.shape):
            state[key] = torch.empty_like(entry.tensor, dtype=whole.dtype)
            load_entry(entry._replace(tensor=state[key], sharding=None), whole)
        else:
            state[key] = whole.clone()  # so that it does not stay a mapping of the file
    optimizer.load_state_dict(state_dict)
