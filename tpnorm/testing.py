"""Checks that a module gives the outputs and gradients of one process when it is sharded."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.ops.checks import check_number, check_seq_dim, check_tensor
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group, TPGroup, as_group, check_even_split
from tpnorm.parallel.state import (
    entries,
    full_grads,
    full_state_dict,
    gradient_entries,
    load_full_state_dict,
)

__all__ = ["assert_gradient_parity"]

# Not a caller's likely seeds: an upstream gradient equal to the input would cancel in a norm.
_BUILD_SEED, _WEIGHT_SEED, _RUN_SEED = 7_368_787, 15_485_863, 32_452_843
_HALF = (torch.float16, torch.bfloat16)


def assert_gradient_parity(
    build: Callable[[Any], nn.Module],
    inputs: Tensor | Sequence[Any],
    *,
    kwargs: Mapping[str, Any] | None = None,
    tp_group: TPGroup = None,
    split: bool | Sequence[bool] | None = None,
    seq_dim: int = 0,
    tolerance: float | None = None,
) -> None:
    """Assert that `build(tp_group)` has the outputs and gradients of `build(None)`.

    All ranks must call it. Both modules get the same random weights, seed and random upstream
    gradients. On a mismatch every rank raises the same AssertionError, which names each tensor and
    the likely cause. The caller's random state is left as it was.

    Args:
        inputs: the whole input, or a tuple of positional arguments. The first rank's values count.
        kwargs: keyword arguments, whole on every rank.
        tp_group: a ProcessGroup or 1-D DeviceMesh; by default the world.
        split: whether the sharded module takes this rank's slice along `seq_dim`, for all inputs
            or for each; by default for the floating-point ones. Outputs are told by their shapes.
        tolerance: the bound on each tensor's `|got - want| / |want|`; by default 1e-5, or 5e-2 if
            a parameter or output has 16 bits.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise TypeError(
            f"build must be a function from a tp_group to a module, got {type(build).__name__}"
        )
    if tp_group is None:
        if not dist.is_initialized():
            raise ValueError("tp_group defaults to the world: call init_process_group first")
        tp_group = dist.group.WORLD
    inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    device = _device(inputs)

    def build_seeded(group: TPGroup) -> nn.Module:
        with _seeded(_BUILD_SEED, device):
            return build(group)

    with _seeded(_WEIGHT_SEED, device):
        whole, sharded = twins(build_seeded, tp_group)
    compare(whole, sharded, inputs, kwargs or {}, as_group(tp_group), split, seq_dim, tolerance)


def randomise(module: nn.Module) -> dict[str, Tensor]:
    """Load random parameters, since ones and zeros hide mistakes, and return the whole state."""
    state = full_state_dict(module)
    for entry in entries(module):
        if isinstance(entry.tensor, nn.Parameter) and entry.tensor.is_floating_point():
            value = state[entry.name]
            noise = torch.randn_like(value)
            matrix = value.dim() == 2
            state[entry.name] = noise * value.shape[1] ** -0.5 if matrix else value + 0.3 * noise
    load_full_state_dict(module, state)
    return state


def twins(build: Callable[[Any], nn.Module], tp_group: TPGroup) -> tuple[nn.Module, nn.Module]:
    """`build(None)` and `build(tp_group)` with the same random weights."""
    whole, sharded = build(None), build(tp_group)
    load_full_state_dict(sharded, randomise(whole))
    return whole, sharded


def error_floor(tensors: Mapping[str, Tensor]) -> float:
    """The least scale for an error among these: a key bias has a true gradient of zero."""
    return 1e-2 * sum(float(t.detach().double().square().sum()) for t in tensors.values()) ** 0.5


def relative_error(got: Tensor, want: Tensor, floor: float = 0.0) -> float:
    got, want = got.detach().double(), want.detach().double()
    difference = (got - want).norm()
    return float(difference / want.norm().clamp(min=floor)) if difference else 0.0


class _Pair(NamedTuple):
    got: Tensor
    want: Tensor
    replicated: bool  # all ranks should have the same values
    floor: float = 0.0


@torch.enable_grad()
def compare(
    whole: nn.Module,
    sharded: nn.Module,
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any],
    group: Group,
    split: bool | Sequence[bool] | None,
    seq_dim: int,
    tolerance: float | None,
) -> None:
    """One forward and backward of each module. Gradients add to those that they have."""
    if tolerance is not None:
        check_number("tolerance", tolerance, 0)
    device, dims = _device(inputs), _split_dims(inputs, split, seq_dim, group)
    inputs = [_from_first_rank(x, device, group) for x in inputs]
    kwargs = {name: _from_first_rank(x, device, group) for name, x in kwargs.items()}
    leaves = [_leaf(x) for x in inputs]
    shards = [_leaf(_own(x, dim, group)) for x, dim in zip(inputs, dims, strict=True)]

    with _seeded(_RUN_SEED, device):
        want = dict(_tensors("output", whole(*leaves, **kwargs)))
        upstream = {name: torch.randn_like(t) for name, t in want.items() if t.requires_grad}
        if not upstream:
            raise ValueError("build's module returns no tensor that has a gradient")
        torch.autograd.backward([want[name] for name in upstream], list(upstream.values()))
    with _seeded(_RUN_SEED, device):
        got = dict(_tensors("output", sharded(*shards, **kwargs)))
        cuts = _output_dims(got, want, group)
        slices = [_own(grad, cuts[name], group) for name, grad in upstream.items()]
        torch.autograd.backward([got[name] for name in upstream], slices)

    pairs = {n: _Pair(got[n], _own(want[n], cuts[n], group), cuts[n] is None) for n in want}
    for index, (leaf, shard, dim) in enumerate(zip(leaves, shards, dims, strict=True)):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            pair = _Pair(_grad(shard), _own(_grad(leaf), dim, group), dim is None)
            pairs[f"gradient of input {index}"] = pair
    pairs |= _parameter_pairs(whole, sharded, group)
    if tolerance is None:
        half = any(t.dtype in _HALF for t in (*whole.parameters(), *want.values()))
        tolerance = 5e-2 if half else 1e-5

    local = [relative_error(pair.got, pair.want, pair.floor) for pair in pairs.values()]
    errors = torch.tensor(_gathered(local, group), dtype=torch.float64).amax(0).tolist()
    problems = [
        f"{name} is off by {error:.1e}: {_cause(pair, group, tolerance)}"
        for (name, pair), error in zip(pairs.items(), errors, strict=True)
        if not error <= tolerance
    ]
    if problems and problems[0].startswith("output"):
        problems.append(
            "Start with the output, which the gradients follow. Look for positions that restart on "
            "each rank, and for torch's own dropout, whose mask depends on the shard."
        )
    _fail_together(problems, group)


def _cause(pair: _Pair, group: Group, tolerance: float) -> str:
    """The mistake that would explain a mismatch. All ranks get the same answer."""
    got = pair.got.detach().double()

    def close(value: Tensor, target: Tensor = pair.want) -> bool:
        return all(_gathered(relative_error(value, target, pair.floor) <= tolerance, group))

    if not all(_gathered(bool(got.isfinite().all() and pair.want.isfinite().all()), group)):
        return "not finite"
    if close(got / group.size):
        return (
            f"reduced twice. It is {group.size} times too large, as when ranks that each have the "
            'whole value sum it: check reduce_grad, grad="sum" and any all-reduce of your own'
        )
    if pair.replicated and close(comm.all_reduce(got.clone(), group).wait()):
        if close(got * group.size):
            return f"never reduced, or averaged. It is {group.size} times too small on every rank"
        return (
            "never reduced. The ranks' values add up to the right one: a module of your own needs "
            "tpnorm.replicate, a whole input copy_to_group, and a partial result reduce_from_group"
        )
    if pair.replicated and not close(got, comm.broadcast(got.clone(), group)):
        return "ranks disagree. They should have one value, and their sum is not right either"
    return "wrong values, which no missing or repeated sum of this tensor explains"


def _parameter_pairs(whole: nn.Module, sharded: nn.Module, group: Group) -> dict[str, _Pair]:
    want = full_grads(whole)
    names = set().union(*_gathered({entry.name for entry in gradient_entries(sharded)}, group))
    problems = [f"{name} has a gradient on one process only" for name in want if name not in names]
    problems += [f"{name} has a gradient only when sharded" for name in sorted(names - set(want))]
    _fail_together(problems, group)
    for entry in entries(sharded):  # all ranks must gather the same tensors
        if entry.name in names and entry.grad is None:
            entry.tensor.grad = torch.zeros_like(entry.tensor)
    got, floor = full_grads(sharded), error_floor(want)
    return {f"gradient of {name}": _Pair(got[name], want[name], True, floor) for name in want}


def _split_dims(inputs: Sequence[Any], split: Any, seq_dim: int, group: Group) -> list[int | None]:
    check_seq_dim(seq_dim)
    if split is None:
        split = [isinstance(x, Tensor) and x.is_floating_point() for x in inputs]
    elif isinstance(split, bool):
        split = [split and isinstance(x, Tensor) for x in inputs]
    if not isinstance(split, Sequence) or len(split) != len(inputs):
        raise ValueError(f"split must be a bool, or one for each of {len(inputs)} inputs: {split}")
    for index, x in enumerate(inputs):
        if split[index]:
            check_even_split(f"input {index}", x, seq_dim, group)
    return [seq_dim if wanted else None for wanted in split]


def _output_dims(got: dict[str, Tensor], want: dict[str, Tensor], group: Group) -> dict[str, Any]:
    """The dimension along which each output is sharded, or None if it is whole."""
    dims: dict[str, int | None] = {}
    problems = [f"{name} is returned only when sharded" for name in got if name not in want]
    for name, tensor in want.items():
        even = [dim for dim, size in enumerate(tensor.shape) if size % group.size == 0]
        shapes = {_own(tensor, dim, group).shape: dim for dim in (*even, None)}
        if name not in got:
            problems.append(f"{name} is missing when sharded")
        elif got[name].shape not in shapes:
            problems.append(
                f"{name} has shape {tuple(got[name].shape)}, which is neither "
                f"{tuple(tensor.shape)} nor an equal shard of it"
            )
        elif tensor.requires_grad and not got[name].requires_grad:
            problems.append(f"{name} has a gradient on one process only")
        else:
            dims[name] = shapes[got[name].shape]
    _fail_together(problems, group)
    if any(theirs != dims for theirs in _gathered(dims, group)):
        _fail_together(["ranks disagree on the shapes of the outputs"], group)
    return dims


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a module's result, by name."""
    if isinstance(value, Tensor):
        yield name, value.full_tensor() if isinstance(value, DTensor) else value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}[{key!r}]", item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors(f"{name}.{field.name}", getattr(value, field.name))


def _device(inputs: Sequence[Any]) -> torch.device:
    first: Any = next((x for x in inputs if isinstance(x, Tensor)), None)
    check_tensor("inputs, or one of them,", first)
    return first.device


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in gpus),
        ):
            generator.manual_seed(seed)
        yield


def _from_first_rank(x: Any, device: torch.device, group: Group) -> Any:
    if not isinstance(x, Tensor) or x.device != device:
        return x
    x = x.detach().clone()
    return x.copy_(comm.broadcast(x, group))  # keeps the strides


def _own(x: Any, dim: int | None, group: Group) -> Any:
    return x if dim is None else x.tensor_split(group.size, dim)[group.rank]


def _leaf(x: Any) -> Any:
    return x.detach().requires_grad_(x.is_floating_point()) if isinstance(x, Tensor) else x


def _grad(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _gathered(value: Any, group: Group) -> list[Any]:
    values = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(values, value, group.process_group)
    return values


def _fail_together(problems: list[str], group: Group) -> None:
    """If any rank has problems, all raise those of the lowest one."""
    if found := next(filter(None, _gathered(problems, group)), None):
        raise AssertionError("\n  ".join([f"{group.size} ranks differ from one process:", *found]))
