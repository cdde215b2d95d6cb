"""Runs one sublayer of the twin, and reads from autograd's graph how its linears are connected.

The *inner* part of a sublayer is what lies between the linears that read its input and the last
one. A rank computes a share of it, and so has only a share of the gradient of whatever flows into
it. A sublayer can therefore be split only if tensors enter and leave that part through the linears.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from tpnorm.checkpointing.override import overridden
from tpnorm.hf.parallelize.twin import Observer
from tpnorm.torch_internals import leaves_of, version_of


class Unsplittable(Exception):
    """Says why a sublayer must run whole."""


class TakesOtherInput(Unsplittable):
    pass


class Call(NamedTuple):
    """A call of a module, as its arguments were before it ran."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def snapshot(value: Any) -> Any:
    """Copy an argument, which the call may change."""
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if type(value) in (tuple, list):
        return type(value)(map(snapshot, value))
    if isinstance(value, Mapping):
        return _map_values(snapshot, value)
    return value


def _map_values(function: Callable[[Any], Any], mapping: Any) -> Any:
    result = copy.copy(mapping)
    for key, value in mapping.items():
        result[key] = function(value)
    return result


class Step(NamedTuple):
    """A call of a child. The nodes and values are from that time, since tensors may be written."""

    input: Tensor
    output: Tensor
    input_node: Any
    output_node: Any
    input_values: Tensor
    output_values: Tensor


@dataclass
class Run:
    """What one run of a sublayer did."""

    x: Any = None  # the leaf behind the first argument
    given_x: Any = None  # that argument itself
    output: Any = None
    steps: dict[nn.Module, Step] = field(default_factory=dict)
    # Layers may hand each other keys and values in a dict, as Gemma 4's do.
    mappings: list[Any] = field(default_factory=list)
    from_mappings: set[Tensor] = field(default_factory=set)
    observer: Observer = field(default_factory=Observer)

    def left_in_mappings(self) -> list[Tensor]:
        values = [list(mapping.values()) for mapping in self.mappings]
        return [leaf for leaf in leaves_of(values) if isinstance(leaf, Tensor)]


_OF_EVERY_MODULE = set(vars(nn.Module()))


def _state(module: nn.Module) -> list[Any]:
    """Return what changes if the module keeps a tensor, as for a loss that another one adds."""
    held: list[Any] = list(module.buffers())
    for part in module.modules():
        held += [value for name, value in vars(part).items() if name not in _OF_EVERY_MODULE]
    tensors = [leaf for leaf in leaves_of(held) if isinstance(leaf, Tensor)]
    return [(id(tensor), version_of(tensor), tensor) for tensor in tensors]


def _fresh(
    result: Run, own_heads: Callable[[Tensor], Tensor], value: Any, in_mapping: bool = False
) -> Any:
    """Copy an argument, cut off from its autograd history, and note its leaves in `result`."""
    if type(value) in (tuple, list):
        return type(value)([_fresh(result, own_heads, entry, in_mapping) for entry in value])
    if isinstance(value, Mapping):
        fresh_entry = partial(_fresh, result, own_heads, in_mapping=True)
        result.mappings.append(_map_values(fresh_entry, value))
        return result.mappings[-1]
    if not isinstance(value, Tensor):
        return value
    is_first = result.x is None and value.is_floating_point()
    leaf = value.detach().requires_grad_(value.requires_grad or is_first)
    if is_first:
        result.x, result.given_x = leaf, leaf.clone()
        return result.given_x
    if in_mapping and leaf.requires_grad:
        result.from_mappings.add(leaf)
        return own_heads(leaf).clone()
    return leaf.clone()


def run(
    call: Call,
    forwards: Mapping[nn.Module, Callable[..., Tensor]],
    own_heads: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    original: Observer | None = None,
) -> Run:
    """Repeat `call` with `forwards` for some children, whose steps it records.

    `own_heads` is applied to the tensors in the arguments that are mappings. `original` is the
    observer of the whole sublayer's run, if this one plays a rank's share.
    """
    result = Run(observer=Observer(original))

    def record(child: nn.Module, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        if child in result.steps:
            raise Unsplittable("it calls one of its linears or norms twice")
        node, values = x.grad_fn, x.detach().clone()
        out = forward(x)
        result.steps[child] = Step(x, out, node, out.grad_fn, values, out.detach().clone())
        return out

    args = _fresh(result, own_heads, call.args)
    kwargs = {name: _fresh(result, own_heads, value) for name, value in call.kwargs.items()}
    with ExitStack() as stack:
        for child, forward in forwards.items():
            stack.enter_context(overridden(child, "forward", partial(record, child, forward)))
        before = _state(call.module)
        with result.observer:
            result.output = call.module.forward(*args, **kwargs)
        if [entry[:2] for entry in _state(call.module)] != [entry[:2] for entry in before]:
            raise Unsplittable("it keeps tensors from call to call")
    return result


class Dataflow(NamedTuple):
    """The roles of a sublayer's linears, and the other parameters of its inner part."""

    readers: list[Any]  # they read the sublayer's input
    latents: list[Any]  # readers whose output another linear reads, as in latent attention
    second: list[Any]  # those other linears
    row: Any
    inner: set[Tensor]
    ends: dict[Any, nn.Module]  # each of these linears, by the node of its output

    def is_inner(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the inner part other than through the last linear."""
        linears, leaves = _behind([tensor.grad_fn], self.ends)
        return bool(linears - {self.row} or leaves & self.inner)


def _behind(nodes: Iterable[Any], ends: Mapping[Any, nn.Module]) -> tuple[set[Any], set[Tensor]]:
    """Return the linears and leaves at which a walk back from `nodes` ends."""
    linears, leaves, seen, waiting = set(), set(), {None}, list(nodes)
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in ends:
            linears.add(ends[node])
        elif hasattr(node, "variable"):
            leaves.add(node.variable)
        else:
            waiting += [earlier for earlier, _ in node.next_functions]
    return linears, leaves


def dataflow(module: nn.Module, seen: Run, linears: Sequence[Any], row: Any) -> Dataflow | None:
    """Return how `linears` lead to `row`, or None if none does."""
    steps = seen.steps
    ends = {steps[linear].output_node: linear for linear in linears}
    before = {linear: _behind([steps[linear].input_node], ends) for linear in linears}
    direct, inner = before[row]
    second = [linear for linear in linears if linear in direct and before[linear][0]]
    latents = [linear for linear in linears if any([linear in before[s][0] for s in second])]
    readers = [m for m in linears if m in latents or (m in direct and m not in second)]
    if not readers:
        return None
    if any([before[latent][0] for latent in latents]):
        raise Unsplittable("it has a chain of more than three linears")
    inner = inner.union(*[before[linear][1] for linear in second]) - seen.from_mappings
    own = set(module.parameters()) - {p for linear in linears for p in linear.parameters()}
    if seen.x in inner or inner & (set(module.parameters()) - own):
        raise Unsplittable("its input or a linear's weight is also used between its linears")
    if inner - own:
        raise TakesOtherInput("a trained tensor from elsewhere is used between its linears")
    if any([before[reader][1] & inner for reader in readers]):
        raise Unsplittable("a parameter is used both before and between its linears")
    ends = {steps[linear].output_node: linear for linear in (*readers, *second, row)}
    return Dataflow(readers, latents, second, row, inner, ends)
