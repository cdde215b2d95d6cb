"""The forwards of a split sublayer and of its linears. Its own code runs between them."""

import types
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tpnorm.checkpointing.override import overridden
from tpnorm.hf.parallelize.calls import own_random_state
from tpnorm.hf.parallelize.linears import column, row, without_filling
from tpnorm.hf.parallelize.parameters import Activity, Cut, own_share, reader_of
from tpnorm.hf.parallelize.split_tensor import (
    Split,
    from_own_tokens,
    has_own_tokens,
    joined,
    own_tokens,
)
from tpnorm.parallel.collectives import collective
from tpnorm.parallel.group import Group
from tpnorm.torch_internals import parameter_slots, version_of

_PRODUCTS = "_tpnorm_products"


class Role(NamedTuple):
    """What a linear of a split sublayer does.

    A "column" gathers the tokens and gives this rank's features, and a "row" does the reverse. A
    "shared" one gives all features of all tokens, and a "second" is a column that reads those.
    """

    kind: Literal["column", "row", "shared", "second"]
    cut: Cut | None


def set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give one module another forward, as a method, so that a deep copy gets one of its own."""
    module.forward = types.MethodType(forward, module)


def group_of_module(module: Any) -> Group:
    return module._sharding.group


def _weights(linear: nn.Module) -> tuple[Any, Any]:
    return own_share(linear, "weight"), own_share(linear, "bias")


def joint_columns(linears: list[Any], x: Tensor) -> tuple[Tensor, list[int]]:
    """Return the outputs of several columns side by side, and their widths."""
    weights, biases = zip(*map(_weights, linears), strict=True)
    return column(x, weights, biases, group_of_module(linears[0])), [len(w) for w in weights]


def _has_its_weight(linear: Any) -> bool:
    """Whether FSDP2, if it has the weight, has gathered it before the linear's own call."""
    weight = parameter_slots(linear).get("weight")
    return not isinstance(linear, FSDPModule) and not reader_of(linear).is_fsdp_shard(weight)


def _column(linear: Any, input: Tensor) -> Tensor:
    """The first linear to read a tensor multiplies for the others too, and leaves them theirs."""
    followers = vars(linear).get("_followers")
    if not followers:
        waiting = vars(input).get(_PRODUCTS, {}).pop(linear, None)
        if waiting is not None and waiting[0] == _state(input):
            return waiting[1]
    linears = [linear, *filter(_has_its_weight, followers or ())]
    together, widths = joint_columns(linears, input)
    if len(linears) == 1:
        return together
    # Copies, since a view that backward saves would keep all of them.
    first, *others = [part.contiguous() for part in together.split(widths, -1)]
    pairs = zip(linears[1:], others, strict=True)
    vars(input)[_PRODUCTS] = {other: (_state(input), out) for other, out in pairs}
    return first


def _state(x: Tensor) -> tuple[Any, ...]:
    return 0 if x.is_inference() else version_of(x), torch.is_grad_enabled()


def _row(linear: Any, input: Tensor) -> Tensor:
    return row(input, *_weights(linear), group_of_module(linear))


def _shared(linear: Any, input: Tensor) -> Tensor:
    group = group_of_module(linear)
    local = F.linear(own_tokens(input, group), *_weights(linear))
    return without_filling(
        collective(local, group, 0, "gather", "reduce_scatter"), input.shape[:-1]
    )


def _second(linear: Any, input: Tensor) -> Tensor:
    return F.linear(input, *_weights(linear))


_BY_ROLE = {"column": _column, "row": _row, "shared": _shared, "second": _second}


def linear_forward(linear: Any, input: Tensor) -> Tensor:
    if not linear._activity.calls:
        return F.linear(input, linear.weight, linear.bias)
    return _BY_ROLE[linear._role.kind](linear, input)


def give_role(linear: Any, role: Role, activity: Activity) -> None:
    linear.__dict__["_role"], linear.__dict__["_activity"] = role, activity
    if role.cut is not None:
        reader_of(linear).set_cut("weight", role.cut)
        if role.kind != "row" and "bias" in linear._sharding.layouts:
            reader_of(linear).set_cut("bias", role.cut)
    set_forward(linear, linear_forward)


@dataclass
class SplitSublayer:
    """What the forward of a split sublayer needs."""

    group: Group
    forward: Any  # the sublayer's own, or a fused one, as a method
    activity: Activity
    linears: dict[str, nn.Module]  # by their paths
    attributes: list[tuple[nn.Module, str, Any]]  # this rank's, for the length of a call
    heads: Cut | None
    has_dropout: bool
    is_layer: bool  # its MLP's linears stand in the layer itself, beside other sublayers


def has_dropout(module: nn.Module) -> bool:
    return any([isinstance(part, nn.Dropout) and part.p > 0 for part in module.modules()])


def _check_linears(module: Any) -> bool:
    """Refuse a linear that was replaced, and return whether any has an adapter."""
    adapted = False
    for path, linear in module._split.linears.items():
        found = module.get_submodule(path)
        if found is not linear:
            adapted = True
            known = all(
                [reader_of(m) or not list(m.parameters(recurse=False)) for m in found.modules()]
            )
            if not known or linear not in found.modules():
                raise ValueError(
                    f"{type(module).__name__}.{path} is split over the ranks, but was replaced "
                    f"by a {type(found).__name__} with other weights: change the model before "
                    "parallelize, or use PEFT's LoRA"
                )
    return adapted


def sublayer_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the sublayer on this rank's share, and give its attention weights for all heads."""
    split: SplitSublayer = module._split
    adapted, group = _check_linears(module), split.group
    drops = module.training and (split.has_dropout or (adapted and has_dropout(module)))
    x = args[0] if args else kwargs.get("hidden_states")
    with ExitStack() as stack:
        if drops and group.size > 1 and not split.is_layer and isinstance(x, Tensor):
            stack.enter_context(own_random_state(group, x.device))
            # Each rank must then draw for its own tokens only, also before the first linear.
            if args:
                args = _by_tokens(x, group), *args[1:]
            else:
                kwargs["hidden_states"] = _by_tokens(x, group)
        for part, name, value in split.attributes:
            stack.enter_context(overridden(part, name, value))
        split.activity.calls += 1
        try:
            output = split.forward(*args, **kwargs)
        finally:
            split.activity.calls -= 1
    if split.heads is None or type(output) is not tuple:
        return output
    return output[0], *[_all_heads(entry, split.heads, group) for entry in output[1:]]


def _by_tokens(x: Tensor, group: Group) -> Tensor:
    return x if has_own_tokens(x) else from_own_tokens(own_tokens(x, group), x.shape[:-1], group)


def _all_heads(weights: Any, heads: Cut, group: Group) -> Any:
    sizes = tuple([heads.width(rank) for rank in range(group.size)])
    if type(weights) is not Tensor or weights.dim() != 4 or weights.shape[1] != sizes[group.rank]:
        return weights
    shape = (len(weights), sum(sizes), *weights.shape[2:])
    return joined(weights, Split(group, shape, 1, sizes), shape)
