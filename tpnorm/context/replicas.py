"""The weights of a context-parallel model, of which every rank of `cp_group` has a replica.

Each rank's gradient comes from its own stripe, so the ranks must average them, as data-parallel
ranks do. FSDP2 and DDP do that if their ranks include the group's. Any other weight gets a hook
that all-reduces its gradient before autograd accumulates it. A mean of equal values changes
nothing, so no combination of these can count a gradient twice.

Hooks belong to tensors, which `to_empty`, `add_lora` and `deepcopy` replace. So every forward sets
them again. Before an optimizer steps, the ranks compare gradients, which finds any that was missed.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpnorm.ops.backend import compute_dtype
from tpnorm.parallel import checksums, comm
from tpnorm.parallel.group import Group, spans
from tpnorm.parallel.guard import is_due, unseen, watch_of
from tpnorm.parallel.layout import sharding_of
from tpnorm.parallel.parameters import as_gradient, describe
from tpnorm.torch_internals import (
    FSDP_MARK,
    parameter_slots,
    running_backward,
    running_ddp,
    set_gradient_hook,
    unwrap,
)

_all: weakref.WeakKeyDictionary["Replicas", None] = weakref.WeakKeyDictionary()  # in order
_unprepared: weakref.WeakSet["Replicas"] = weakref.WeakSet()
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()


class Replicas:
    """The weights under `model`. With `reduce_grad`, their gradients are averaged over `cp`."""

    def __init__(self, model: nn.Module | None, cp: Group, reduce_grad: bool) -> None:
        self._model = (lambda: None) if model is None else weakref.ref(model)
        self.cp, self.reduce_grad = cp, reduce_grad
        self._ranks = set(dist.get_process_group_ranks(cp.process_group))
        self._forwards = 0
        _all[self] = None
        _unprepared.add(self)
        _watch_optimizers()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Replicas":
        return Replicas(memo.get(id(self._model())), self.cp, self.reduce_grad)

    def parameters(self) -> list[Tensor]:
        model = self._model()
        return [] if model is None else list(model.parameters())

    def _outside_fsdp(self) -> list[tuple[str, Tensor, nn.Module]]:
        """Return the name, tensor and module of each parameter that FSDP2 does not manage."""
        model = self._model()
        return [
            (f"{path}.{name}".lstrip("."), parameter, module)
            for path, module in ([] if model is None else model.named_modules())
            if FSDP_MARK not in module.__dict__
            for name, parameter in parameter_slots(module).items()
            if parameter is not None and parameter.is_floating_point()
        ]

    def before_forward(self, refresh: bool) -> None:
        """With `refresh`, set the hooks, and compare the ranks' weights if that is due."""
        if self._model() is None:
            raise ValueError(
                "this layer has been copied or taken out of its context-parallel model, which "
                "reduced its gradients: call tpnorm.context_parallel on the module that now owns it"
            )
        if not refresh or running_backward() is not None:
            return
        self.set_hooks()
        watch = watch_of(self.cp)
        if not self._forwards:
            watch.calls.clear()  # so that this model's next inputs are checked
        self._forwards += 1
        if not is_due(self._forwards):
            return
        weights = {name: unwrap(parameter) for name, parameter, _ in self._outside_fsdp()}
        if weights and watch.can_note(first := next(iter(weights.values()))):
            with unseen():
                watch.note(_judge_weights, {k: checksums.of_replica(w) for k, w in weights.items()})
                watch.exchange(self.cp, first)

    def _is_reduced_by_ddp(self) -> bool:
        ddp = running_ddp()
        if ddp is None or self._model() not in ddp.modules():
            return False
        return self._ranks <= set(dist.get_process_group_ranks(ddp.process_group))

    def set_hooks(self) -> None:
        """Hook the parameters whose gradients nothing else is going to average."""
        _unprepared.discard(self)
        hooks = self.reduce_grad and not self._is_reduced_by_ddp()
        for _, parameter, module in self._outside_fsdp():
            if not parameter.requires_grad:
                continue
            sharding, hook = sharding_of(module), None
            if hooks:
                uses_main_grad = sharding is not None and sharding.main_grad
                main_grad = parameter.__dict__.get("main_grad") if uses_main_grad else None
                hook = functools.partial(_average, self.cp, main_grad)
            if parameter.is_leaf:
                set_gradient_hook(parameter, "tpnorm.context_parallel", hook)
            elif hook is not None:  # `replicate` or `functional_call` has put it there for one call
                parameter.register_hook(hook)


def _mean(local: Tensor, cp: Group) -> Tensor:
    return comm.all_reduce(local.to(compute_dtype(local.dtype)) / cp.size, cp).wait()


def _average(cp: Group, main_grad: Tensor | None, grad: Tensor | None) -> Tensor | None:
    """Return the ranks' mean of `grad`, and replace `main_grad` with the ranks' mean of that."""
    if main_grad is not None:  # what earlier micro-batches have left in it is equal on all ranks
        unwrap(main_grad).copy_(_mean(unwrap(main_grad), cp))
    return None if grad is None else as_gradient(_mean(unwrap(grad), cp), describe(grad))


# Compiled code runs no `before_forward`. But new parameters make the compiler trace again, and
# attention's operator is eager code, so these two set the hooks between them.


@torch.compiler.assume_constant_result
def mark_unprepared() -> None:
    _unprepared.update(_all)


def prepare_unprepared() -> None:
    for weights in list(_unprepared):
        weights.set_hooks()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_compare_gradients))


def _compare_gradients(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """When due, raise on every rank if the ranks of a `cp_group` are about to step apart."""
    _steps[optimizer] = _steps.get(optimizer, 0) + 1
    # ZeroRedundancyOptimizer steps an inner optimizer, which has other parameters on each rank.
    if not is_due(_steps[optimizer]) or any(getattr(o, "optim", None) is optimizer for o in _steps):
        return
    parameters = [p for options in optimizer.param_groups for p in options["params"]]
    trained = set(parameters)
    groups = {w.cp.name: w.cp for w in _all if not trained.isdisjoint(w.parameters())}
    for cp in groups.values():
        watch, beside = watch_of(cp), unwrap(parameters[0])
        if not watch.can_note(beside):
            continue
        with unseen():
            named = {
                f"the optimizer's parameter {index}, of shape {list(p.shape)},": p
                for index, p in enumerate(parameters)
                if not nn.parameter.is_lazy(p) and p.is_floating_point() and not spans(p, cp)
            }
            if _steps[optimizer] == 1:  # compiled code has not compared the weights
                watch.note(_judge_weights, {k: checksums.of_replica(p) for k, p in named.items()})
            watch.note(_judge_gradients, {k: _of_gradient(p) for k, p in named.items()})
            watch.exchange(cp, beside)


def _of_gradient(parameter: Tensor) -> Tensor:
    grad = parameter.grad
    return checksums.checksum(unwrap(parameter).new_empty(0) if grad is None else grad)


def _judge_weights(names: Sequence[str], sums: Tensor) -> None:
    checksums.refuse(
        names,
        checksums.differing(sums, checksums.WEIGHT_TOLERANCE),
        "must be the same on every rank of cp_group, but differs. Seed the ranks alike before you "
        "build the model, or give them all the same state with tpnorm.load_full_state_dict",
    )


def _judge_gradients(names: Sequence[str], sums: Tensor) -> None:
    checksums.refuse(
        names,
        checksums.differing(sums, checksums.WEIGHT_TOLERANCE),
        "has another gradient on each rank of cp_group, so it was not reduced over that group. "
        "Give the whole model to tpnorm.context_parallel, or to an FSDP2 or DDP whose ranks "
        "include those of cp_group",
    )
