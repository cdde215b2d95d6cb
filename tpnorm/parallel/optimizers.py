"""Looks at each optimizer that trains parameters of a tensor-parallel group, before it steps.

torch's global step hook sees the gradients as they will be applied, after a user's own clipping and
reductions, and it runs outside compiled code and CUDA graphs. It notes checksums for
`tpnorm.parallel.guard`, and refuses an optimizer that needs whole matrices.
"""

import copy
import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpnorm.parallel import checksums
from tpnorm.parallel.group import Group, spans
from tpnorm.parallel.guard import Watch, is_due, unseen, watch_of
from tpnorm.parallel.layout import Sharding, known_parameters
from tpnorm.parallel.plain_shards import guard_shard
from tpnorm.torch_internals import unwrap

_modules: weakref.WeakSet[Any] = weakref.WeakSet()


class Enrolment:
    """An attribute that makes its module, and any deep copy of that, known to the step hook."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        _modules.add(module)
        _install_hook()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Enrolment":
        return Enrolment(memo[id(self.module())])


def enrol(module: nn.Module, group: Group, *, is_layer: bool) -> Sharding:
    """Give a module its `Sharding`, and have the checks follow its loads and optimizer steps."""
    sharding = Sharding(group, type(module).__name__, is_layer=is_layer)
    module.__dict__["_sharding"] = sharding
    if group.process_group is not None:
        module.__dict__["_enrolment"] = Enrolment(module)
        module.register_load_state_dict_pre_hook(_check_again)
    return sharding


def _check_again(module: Any, state: dict[str, Any], *_: Any) -> None:
    """Start the checks anew, but ever more rarely for a teacher that is loaded at every step."""
    sharding = module._sharding
    if state:  # a partial state dict may have nothing for this module
        sharding.loads += 1
        if sharding.loads < 8 or is_due(sharding.loads):
            sharding.unchecked, watch = True, watch_of(sharding.group)
            watch.loads += 1
            watch.loaded[module] = None


class _Known(NamedTuple):
    name: str
    dim: int | None  # None for a replica
    sharding: Sharding


@dataclass
class _History:
    """What the hook keeps of one optimizer."""

    steps: int = 0  # since it was built, or a state dict was loaded into its model
    loads: int = 0  # of its groups, at the last step
    tried: int = 0  # how many of its parameter groups are known to be elementwise
    check_calls: dict[Watch, int] = field(default_factory=dict)  # each group's, at the last step
    on_mesh: list[Tensor] = field(default_factory=list)
    plain_shards: dict[Tensor, str] = field(default_factory=dict)  # with their names
    first_checksums: dict[Tensor, Tensor] = field(default_factory=dict)  # of unknown parameters


_histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Inspect the optimizer if that is due, and count its step for each of its groups."""
    history = _histories.get(optimizer) or _histories.setdefault(optimizer, _History())
    if (loads := sum(watch.loads for watch in history.check_calls)) != history.loads:
        history.steps, history.loads = 0, loads
    if is_due(history.steps + 1):
        _inspect(optimizer, history)
    history.steps += 1
    overflow = getattr(optimizer, "found_inf", None)  # how a GradScaler skips a fused step
    for watch in history.check_calls:
        history.check_calls[watch] = watch.check_calls
        if overflow is None or watch.can_note(overflow):
            watch.updates = watch.updates + (1 if overflow is None else overflow.sum() == 0)
    # torch's foreach and fused steps do not raise a DTensor's version, which backward watches.
    torch.autograd.graph.increment_version([p for p in history.on_mesh if p.grad is not None])


def _known() -> dict[Tensor, _Known]:
    """The parameters of all modules that are on a group."""
    return {
        parameter: _Known(f"{module._sharding.owner}.{name}", dim, module._sharding)
        for module in list(_modules)
        for name, parameter, dim in known_parameters(module)
    }


def _inspect(optimizer: Optimizer, history: _History) -> None:
    """Find the optimizer's groups, and note checksums of its parameters for each."""
    known = _known()
    parameters = [p for options in optimizer.param_groups for p in options["params"]]
    history.on_mesh = [p for p in parameters if p in known and isinstance(p, DTensor)]
    groups = {}
    for parameter in filter(known.__contains__, parameters):
        name, dim, sharding = known[parameter]
        if sharding.group.size > 1:
            groups[sharding.group.name] = sharding.group, unwrap(parameter)
            if dim is not None and sharding.group.mesh is None:
                history.plain_shards[parameter] = name
    for group, local in groups.values():
        watch = watch_of(group)
        if watch.can_note(local):
            with unseen():
                _refuse_whole_matrix_updates(optimizer, history)
                _note_parameters(group, parameters, known, history)
                # The next forward compares the notes, since a GradScaler may keep some ranks from
                # this step. But compiled layers and replays run no check, and others may not wait.
                if history.check_calls.get(watch) == watch.check_calls or watch.postponed:
                    watch.exchange(group, local)
        if not history.check_calls:
            optimizer.register_state_dict_post_hook(_guard_state_dict)
        history.check_calls.setdefault(watch, watch.check_calls)
    history.loads = sum(watch.loads for watch in history.check_calls)


def _guard_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Keep the state of plain shards out of distributed checkpoints."""
    names = _histories[optimizer].plain_shards
    parameters = [p for options in optimizer.param_groups for p in options["params"]]
    numbers = [number for options in state_dict["param_groups"] for number in options["params"]]
    for number, parameter in zip(numbers, parameters, strict=True):
        if parameter in names and number in state_dict["state"]:
            name = f"the optimizer's state for {names[parameter]}"
            state_dict["state"][number] = {
                key: guard_shard(name, value.detach()) if getattr(value, "ndim", 0) else value
                for key, value in state_dict["state"][number].items()
            }


def _note_parameters(
    group: Group, parameters: list[Tensor], known: dict[Tensor, _Known], history: _History
) -> None:
    """Note checksums of shards, of replicas and their gradients, and of unknown parameters."""
    # A model with no shards of tpnorm's splits its other parameters in some way of its own.
    of_group = {p: found for p, found in known.items() if found.sharding.group.name == group.name}
    has_shards = any(found.dim is not None for found in of_group.values())
    shards, replicas, gradients, unknown = {}, {}, {}, {}
    for index, parameter in enumerate(parameters):
        if nn.parameter.is_lazy(parameter):
            continue
        name = f"the optimizer's parameter {index}, of shape {list(unwrap(parameter).shape)},"
        if (found := of_group.get(parameter)) is None:
            if has_shards and parameter not in known and _may_be_replica(parameter, group):
                if parameter not in history.first_checksums:
                    history.first_checksums[parameter] = checksums.checksum(parameter)
                pair = history.first_checksums[parameter], _of_gradient(parameter, group)
                unknown[name] = torch.stack(pair)
        elif found.dim is not None:
            if parameter.dim() > 1 and not found.sharding.repeats_itself:
                name = f"the optimizer's parameter {index}, a {found.name},"
                shards[name] = checksums.of_shard(parameter, found.dim)
        elif group.mesh is not None or not spans(parameter, group):
            gradients[f"{name} a {found.name},"] = _of_gradient(parameter, group)
            if not history.steps:  # later, rounding has had time to add up
                replicas[f"{name} a {found.name},"] = checksums.of_replica(parameter)
    least_error = 1e-2 if any(parameter.itemsize < 4 for parameter in parameters) else 1e-3
    watch = watch_of(group)
    watch.note(checksums.judge_shards, shards)
    watch.note(checksums.judge_replicas, replicas)
    watch.note(checksums.judge_unknown, unknown)
    watch.note(functools.partial(checksums.judge_gradients, least_error=least_error), gradients)


def _may_be_replica(parameter: Tensor, group: Group) -> bool:
    """Whether this parameter trains, and neither Megatron's mark nor a DTensor says it is split."""
    is_marked = getattr(parameter, "tensor_model_parallel", False) or spans(parameter, group)
    trains = parameter.requires_grad and parameter.is_floating_point()
    return isinstance(parameter, nn.Parameter) and trains and not is_marked


def _of_gradient(parameter: Tensor, group: Group) -> Tensor:
    """The checksum of a replica's gradient, or zeros where the ranks' may rightly be far apart."""
    grad, local = parameter.grad, unwrap(parameter)
    is_partial = any(placement.is_partial() for placement in getattr(grad, "placements", ()))
    # The order of a sum over three replicas or more can decide a few values that nearly cancel.
    may_cancel = local.numel() < 8 and dist.get_world_size() > 2 * group.size
    if grad is None or is_partial or may_cancel:
        grad = local.new_empty(0)
    return checksums.checksum(grad)


def _refuse_whole_matrix_updates(optimizer: Optimizer, history: _History) -> None:
    """Try each parameter group at its first step, when all ranks do, as a step may communicate."""
    if type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return
    if getattr(optimizer, "gathers_whole_matrices", False):
        return
    names = history.plain_shards
    for options in optimizer.param_groups[history.tried :]:
        shards = {p.dim(): p for p in options["params"] if p in names}
        for shard in shards.values():
            if isinstance(optimizer, torch.optim.LBFGS) or _mixes(optimizer, options, shard):
                raise ValueError(
                    f"{type(optimizer).__name__} updates each element from the whole of a tensor, "
                    f"but {names[shard]} is one rank's shard: build the model with a "
                    "DeviceMesh as tp_group, or use tpnorm.Muon or an elementwise optimizer"
                )
        history.tried += 1


def _mixes(optimizer: Optimizer, options: dict[str, Any], like: Tensor) -> bool:
    """Whether one corner of a parameter gets another update if only the rest of it is different.

    It tries this on a small tensor, with a copy of the optimizer that shares nothing mutable. The
    corner has the largest values, so state that is quantised by a block's maximum does not count.
    """
    settings = {k: v for k, v in vars(optimizer).items() if isinstance(v, float | int | str | None)}
    corner, results = (slice(4),) * like.dim(), []
    index = torch.arange(8 ** like.dim(), device=like.device).view([8] * like.dim())
    signs = index.square().cos().sign()
    for rest in (0.5, 0.05):
        scales = torch.full_like(signs, rest)
        scales[corner] = 1
        parameter = nn.Parameter(signs * scales)
        with torch.random.fork_rng([like.get_device()] if like.is_cuda else []):
            trial = object.__new__(type(optimizer))
            vars(trial).update(settings)
            rate = None if options.get("lr") is None else 0.1  # a warm-up may begin at 0
            try:
                own = copy.deepcopy({**options, "params": None, "lr": rate})
                Optimizer.__init__(trial, [{**own, "params": [parameter]}], {})
                trial.defaults = dict(optimizer.defaults)
                for step in range(3):
                    parameter.grad = signs * scales**2 * (4 + (index + step).sin())
                    trial.step()
            except Exception:  # it needs more of the original, and so cannot be judged
                return False
        results.append(parameter[corner])
    return not torch.allclose(results[0], results[1], rtol=1e-4, atol=1e-6, equal_nan=True)
