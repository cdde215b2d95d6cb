"""Runs a model's twin on a small input, and decides for each module what becomes of it."""

import copy
import fnmatch
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tpnorm.hf.parallelize import formulas, packing, trace
from tpnorm.hf.parallelize.cuts import SublayerCut, candidates
from tpnorm.hf.parallelize.rehearsal import is_exact
from tpnorm.hf.parallelize.trace import Call, Dataflow, Run, TakesOtherInput, Unsplittable
from tpnorm.hf.parallelize.twin import Twin, seeded
from tpnorm.torch_internals import parameter_slots, version_of

NOT_RUN = "it does not run on text"


class SublayerPlan(NamedTuple):
    cut: SublayerCut
    joint: list[list[nn.Module]]  # columns that read the same tensor, in the order of their calls
    shares_heads: bool  # with other layers, through a dict


@dataclass
class Plan:
    """What to do with a model. Its modules are those of the twin."""

    twin: Twin
    ran: set[nn.Module] = field(default_factory=set)
    layers: list[nn.Module] = field(default_factory=list)  # those that run on text
    sublayers: dict[nn.Module, SublayerPlan] = field(default_factory=dict)
    norms: dict[nn.Module, formulas.NormFormula] = field(default_factory=dict)
    experts: dict[nn.Module, formulas.ExpertsFormula] = field(default_factory=dict)
    with_dropout: set[nn.Module] = field(default_factory=set)  # the sublayers that have some
    whole: dict[nn.Module, str] = field(default_factory=dict)  # with the reasons
    leaks: packing.Leaks = field(default_factory=dict)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost `ModuleList`s that have parts of their own."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield from [child] if list(child.children()) else []
        else:
            yield from _layers(child)


def _sublayers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _sublayers(child) if isinstance(child, nn.ModuleList) else [child]


def _is_plain_linear(module: nn.Module) -> bool:
    has_own_forward = type(module).forward is not nn.Linear.forward or "forward" in vars(module)
    return not has_own_forward and parameter_slots(module).get("weight") is not None


def _padding(ids: Tensor) -> Tensor:
    mask = torch.ones_like(ids)
    mask[-1, -1] = 0
    return mask


def _without_experts(*args: Tensor, **kwargs: Tensor) -> Tensor:
    """Depend on the tokens and the router's weights, as experts do."""
    x, weights = [t for t in (*args, *kwargs.values()) if t.is_floating_point()]
    return x * weights.sum(-1, keepdim=True).to(x.dtype)


class _Planner:
    """Judges each module of the twin's layers as its call ends, and so children before parents."""

    def __init__(self, twin: Twin, ranks: int) -> None:
        self.plan, self.ranks = Plan(twin), ranks
        self.layers = list(dict.fromkeys(_layers(twin.model)))
        self.names = {module: name for name, module in twin.model.named_modules()}
        plan = getattr(twin.model, "tp_plan", None) or {}
        self.rowwise = [pattern for pattern, style in plan.items() if style.startswith("rowwise")]
        self.calls: dict[nn.Module, Call] = {}
        self.ran = self.plan.ran
        self.owners: dict[nn.Module, nn.Module] = {}  # the sublayer that each linear belongs to
        self.failures: dict[nn.Module, Unsplittable] = {}
        self.is_busy = False

    def find_experts(self) -> None:
        """Recognise the experts. From then on they pass their input on, which is far quicker."""
        known: dict[str, Any] = {}
        for module in self.names:
            if all([name in parameter_slots(module) for name in formulas.EXPERT_PARAMETERS[:2]]):
                settings = [v for v in vars(module).values() if type(v) in (bool, int, float, str)]
                kind = repr((type(module), module, settings, vars(module).get("forward")))
                if kind not in known:
                    known[kind] = formulas.experts_formula(module)
                if known[kind] is not None:
                    self.plan.experts[module] = known[kind]
                    module.forward = _without_experts

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.is_busy:
            kept = {name: trace.snapshot(value) for name, value in kwargs.items()}
            self.calls[module] = Call(module, trace.snapshot(args), kept)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.is_busy or module in self.failures:
            return
        call, self.is_busy = self.calls.pop(module), True
        try:
            found = self._sublayer(call)
            if self.plan.sublayers.get(module, found) != found:
                raise Unsplittable("it does not work in the same way in every call")
            if found is not None:
                self.plan.sublayers[module] = found
        except Unsplittable as failure:
            # A copy has no traceback, which would keep the run's tensors.
            self.failures[module] = copy.copy(failure)
            self.plan.sublayers.pop(module, None)
        finally:
            self.is_busy = False

    def note(self, module: nn.Module, args: Any) -> None:
        if module not in self.ran and len(args) == 1 and isinstance(args[0], Tensor):
            formula = formulas.norm_formula(module, max(args[0].dim(), 2))
            if formula is not None:
                self.plan.norms[module] = formula
        self.ran.add(module)

    def _sublayer(self, call: Call) -> SublayerPlan | None:
        module = call.module
        has_router = any([part in self.plan.experts for part in module.modules()])
        parts = module.children() if has_router else module.modules()
        free = [m for m in parts if _is_plain_linear(m) and self.owners.get(m, module) is module]
        if len(free) < 2:
            return None
        norms = [m for m in module.children() if m in self.plan.norms and module not in self.layers]
        try:
            with torch.enable_grad():
                seen = trace.run(call, {child: child.forward for child in (*free, *norms)})
        except (Unsplittable, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Unsplittable(f"it cannot be run by itself: {error}") from error
        linears = [child for child in seen.steps if child in free]
        if len(linears) < 2 or seen.x is None:
            return None
        planned = [
            m for m in linears if any([fnmatch.fnmatch(self.names[m], p) for p in self.rowwise])
        ]
        try:
            flow = trace.dataflow(module, seen, linears, row=(planned or linears)[-1])
        except Unsplittable:
            self.owners |= dict.fromkeys(free, module)
            raise
        if flow is None:
            return None
        self.owners |= dict.fromkeys(free, module)
        self._require_all_parameters(module, seen)
        if seen.observer.drops:
            self.plan.with_dropout.add(module)
        return self._first_exact(call, seen, flow)

    def _require_all_parameters(self, module: nn.Module, seen: Run) -> None:
        """Other inputs may use an idle parameter between the linears, where it needs a sum."""
        # A layer's children are sublayers of their own, and experts are left out of the twin's run.
        parts = [module] if module in self.layers else module.modules()
        for part in (part for part in parts if part not in self.plan.experts):
            if not seen.observer.parameters.issuperset(part.parameters(recurse=False)):
                raise Unsplittable("it has a parameter that a short text does not use")

    def _first_exact(self, call: Call, seen: Run, flow: Dataflow) -> SublayerPlan:
        for cut in candidates(call.module, seen, flow, self.ranks):
            if is_exact(call, seen, flow, cut):
                by_input: dict[Tensor, list[nn.Module]] = {}
                for column in (column for column in cut.columns if column not in cut.second):
                    by_input.setdefault(seen.steps[column].input, []).append(column)
                shares_heads = any([tensor.requires_grad for tensor in seen.left_in_mappings()])
                return SublayerPlan(cut, list(by_input.values()), shares_heads)
        raise Unsplittable("no cut by heads or features gives its results")

    def run(self) -> None:
        twin = self.plan.twin
        with ExitStack() as hooks:
            for module in self.names:
                hooks.enter_context(module.register_forward_pre_hook(self.note))
            for module in {m for layer in self.layers for m in layer.modules()}:
                if sum(map(_is_plain_linear, module.modules())) >= 2:
                    hooks.enter_context(
                        module.register_forward_pre_hook(self.before, with_kwargs=True)
                    )
                    hooks.enter_context(module.register_forward_hook(self.after))
            for training in (True, False):
                twin.model.train(training)
                ids = twin.ids(2, 7)
                twin.run(ids, **({} if training else {"attention_mask": _padding(ids)}))

    def keep_shared_heads_together(self) -> None:
        """Layers that hand each other keys and values are either all split or all whole."""
        failed = {type(module) for module in self.failures}
        for module, found in list(self.plan.sublayers.items()):
            if found.shares_heads and type(module) in failed:
                del self.plan.sublayers[module]
                self.failures[module] = Unsplittable("it shares keys with a layer that runs whole")

    def whole_sublayers(self) -> Iterator[tuple[nn.Module, str]]:
        """Yield the sublayers that have a matrix which is neither split nor a router's."""
        plan = self.plan
        covered = {
            p for m, owner in self.owners.items() if owner in plan.sublayers for p in m.parameters()
        }
        covered |= {getattr(*key) for found in plan.sublayers.values() for key in found.cut.inner}
        covered |= {p for module in plan.experts for p in module.parameters()}
        for layer in self.layers:
            if layer not in self.ran:
                yield layer, NOT_RUN
                continue
            routers = {1} | {len(m.down_proj) for m in layer.modules() if m in plan.experts}  # type: ignore[arg-type]
            failure = self.failures.get(layer)
            for child in _sublayers(layer):
                matrices = [p for p in child.parameters() if p.dim() > 1 and len(p) not in routers]
                # Such a linear runs on each rank's own tokens, as for Gemma 4's extra inputs.
                is_alone = _is_plain_linear(child) and isinstance(failure, TakesOtherInput | None)
                if not is_alone and not covered.issuperset(matrices):
                    reasons = (self.failures.get(m) for m in (*child.modules(), layer))
                    reason = next(
                        filter(None, reasons), "its weights are not those of a known sublayer"
                    )
                    yield child, NOT_RUN if self.ran.isdisjoint(child.modules()) else str(reason)


def _plan_with(twin: Twin, ranks: int) -> Plan:
    def state() -> set[tuple[str, int, int]]:
        modules = {(name, id(module), 0) for name, module in twin.model.named_modules()}
        return modules | {(name, id(p), version_of(p)) for name, p in twin.model.named_parameters()}

    planner, before = _Planner(twin, ranks), state()
    planner.find_experts()
    planner.run()
    if changed := {name for name, *_ in before ^ state()}:
        raise ValueError(f"its forward changes {min(changed)}")
    planner.plan.layers = layers = [layer for layer in planner.layers if layer in planner.ran]
    if not layers:
        raise ValueError("it runs no ModuleList of layers")
    planner.keep_shared_heads_together()
    planner.plan.whole = dict(planner.whole_sublayers())
    planner.plan.leaks = packing.find_leaks(twin, layers)
    return planner.plan


def _trial_dtypes(device: torch.device) -> list[torch.dtype]:
    """Return the dtypes to try in turn. Some of transformers' GPU kernels take no float32."""
    return [torch.float32, torch.bfloat16] if device.type == "cuda" else [torch.float32]


def make_plan(
    model: Any, bases: dict[nn.Module, nn.Module], ranks: int, device: torch.device
) -> Plan:
    """Return the plan for `model`, which it leaves as it is, or raise ValueError."""
    untried = _trial_dtypes(device)
    while True:
        dtype = untried.pop(0)
        try:
            with seeded(device):
                return _plan_with(Twin(model, bases, device, dtype), ranks)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if not untried:
                raise ValueError(
                    f"parallelize cannot check this {type(model).__name__} on a small batch of "
                    f"input_ids, and so has left it as it was: {error}"
                ) from error
