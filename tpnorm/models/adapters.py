"""Adds low-rank adapters to the linears that PEFT's names choose, and merges them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tpnorm.layers.attention import ParallelAttention
from tpnorm.layers.expert_lora import ExpertsLowRank
from tpnorm.layers.expert_weights import ExpertsGateUp, GateWeight, StackedWeight
from tpnorm.layers.linear import ColumnParallelLinear, RowParallelLinear
from tpnorm.layers.lora import LowRank
from tpnorm.layers.mlp import SwiGLUMLP
from tpnorm.layers.moe import MixtureOfExperts
from tpnorm.layers.ungated_mlp import ParallelMLP
from tpnorm.models.decoder import Decoder
from tpnorm.models.families import FAMILIES, Family, to_hugging_face
from tpnorm.ops import checks
from tpnorm.parallel.parameters import skip_seeds
from tpnorm.parallel.state import entries
from tpnorm.torch_internals import FSDP_MARK, WRAPPED_NAMES, child_slots

ALL_LINEAR = "all-linear"
# PEFT's names for the projections in each linear of a sublayer, outside a decoder.
_PROJECTIONS: dict[type[nn.Module], dict[str, tuple[str, ...]]] = {
    ParallelAttention: {"qkv": ("q_proj", "k_proj", "v_proj"), "out": ("o_proj",)},
    SwiGLUMLP: {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)},
    ParallelMLP: {"up": ("up_proj",), "down": ("down_proj",)},
    MixtureOfExperts: {
        "router": ("gate",),
        "gate_up": ("experts.gate_up_proj",),
        "down": ("experts.down_proj",),
        "shared_gate": ("shared_expert_gate",),
    },
}
# The names that experts had before transformers stacked them, which PEFT still takes together.
_UNSTACKED = {"gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]], "down_proj": [["w2"]]}


class NamedLinear(NamedTuple):
    """A parallel linear, its path in the model, and PEFT's name for each projection in it.

    The weights of a `MixtureOfExperts` count as linears with one projection each.
    """

    linear: Any
    path: str
    names: Sequence[str]

    @property
    def parts(self) -> tuple[int, ...]:
        """How many output features each of the projections has."""
        if len(self.names) == 1:
            return (self.linear.out_features,)
        return self.linear._sharding.layouts["weight"].packing.parts

    @property
    def experts(self) -> int | None:
        """How many experts' matrices the weight stacks, or None if it is one matrix."""
        is_stacked = isinstance(self.linear, StackedWeight)
        return self.linear._sharding.layouts["weight"].shape[0] if is_stacked else None

    def other_names(self) -> list[list[str]]:
        """Groups of names, each of which stands for these stacked experts if all are given."""
        prefix, _, kind = self.names[0].rpartition(".")
        groups = _UNSTACKED.get(kind, []) if self.experts else []
        return [[_join(prefix, name) for name in group] for group in groups]


def _family(model: Decoder) -> Family:
    with suppress(ValueError):  # a model that cannot be exported may still have adapters
        return FAMILIES[to_hugging_face(model._built_from)["model_type"]]
    return FAMILIES[model._built_from.model_type]


def _join(*names: str) -> str:
    return ".".join(filter(None, names))


def _walk(module: nn.Module, path: str, names: Sequence[str] = ()) -> Iterator[NamedLinear]:
    if isinstance(module, ColumnParallelLinear | RowParallelLinear | StackedWeight | GateWeight):
        packing = module._sharding.layouts["weight"].packing
        count = 1 if packing is None else len(packing.parts)
        if len(names) != count:
            names = [path] if count == 1 else [_join(path, str(index)) for index in range(count)]
        yield NamedLinear(module, path or "module", names)
        return
    known = next((found for kind, found in _PROJECTIONS.items() if isinstance(module, kind)), {})
    for name, child in child_slots(module).items():
        if child is not None and name in WRAPPED_NAMES:
            yield from _walk(child, path, names)
        elif child is not None:
            parts = [_join(path, part) for part in known.get(name, ())]
            yield from _walk(child, _join(path, name), parts)


def named_linears(module: nn.Module) -> list[NamedLinear]:
    """The parallel linears under `module`. A decoder's have the names of its family."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
    in_decoders: dict[nn.Module, list[str]] = {}
    for decoder in module.modules():
        if isinstance(decoder, Decoder):
            family = _family(decoder)
            for named in _walk(decoder, ""):
                names = family.module_names(named.path)
                is_stacked = names and named.experts
                in_decoders[named.linear] = (
                    [family.stacked_name(named.path)] if is_stacked else names
                )
    found = {named.linear: named for named in _walk(module, "")}
    return [
        named._replace(names=in_decoders.get(named.linear) or named.names)
        for named in found.values()
    ]


def ends_with(name: str, target: str) -> bool:
    """Whether `target` is the last one or more components of a dotted name."""
    return name == target or name.endswith(f".{target}")


def _matches(named: NamedLinear, name: str, target: str, may_be_pattern: bool) -> bool:
    """Whether `target` names the projection `name`, or the whole linear that has it."""
    if target == ALL_LINEAR or ends_with(named.path, target) or ends_with(name, target):
        return True
    try:
        return may_be_pattern and re.fullmatch(target, name) is not None
    except re.error as error:
        raise ValueError(f"targets {target!r} is no regular expression: {error}") from None


def _choose(
    found: list[NamedLinear], targets: str | Iterable[str]
) -> list[tuple[NamedLinear, list[bool]]]:
    """The linears that `targets` names, each with a flag for each projection that it names."""
    is_one = isinstance(targets, str)
    listed = [targets] if isinstance(targets, str) else list(targets)
    if not listed or not all(isinstance(target, str) for target in listed):
        raise TypeError(f"targets must be {ALL_LINEAR!r} or a list of names, got {targets!r}")
    projections, chosen = [(named, name) for named in found for name in named.names], set()
    others = [(named, name) for named in found for group in named.other_names() for name in group]
    for target in listed:
        matches = {
            (n.path, name) for n, name in projections + others if _matches(n, name, target, is_one)
        }
        if not matches:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for _, name in projections))
            raise ValueError(
                f"the target {target!r} names no parallel linear: there are {known or 'none'}"
            )
        chosen |= matches
    for named in found:
        for group in named.other_names():
            given = [name for name in group if (named.path, name) in chosen]
            if given == group:
                chosen.add((named.path, named.names[0]))
            elif given and (named.path, named.names[0]) not in chosen:
                raise ValueError(
                    f"the experts have one pair for {' and '.join(group)}, so targets must name "
                    "both or neither"
                )
    flagged = [(named, [(named.path, name) in chosen for name in named.names]) for named in found]
    return [(named, flags) for named, flags in flagged if any(flags)]


def _choose_in_stage(
    module: nn.Module, found: list[NamedLinear], targets: str | Iterable[str]
) -> tuple[list[tuple[NamedLinear, list[bool]]], int, int]:
    """Return what `_choose` does, and the seeds that earlier and later stages draw for adapters."""
    if not isinstance(module, Decoder) or module.stage is None:
        return _choose(found, targets), 0, 0
    whole = named_linears(Decoder(module._built_from, device="meta"))
    flags_of = {named.path: flags for named, flags in _choose(whole, targets)}
    chosen = [(named, flags_of[named.path]) for named in found if named.path in flags_of]
    if next(module.parameters()).is_meta:
        return chosen, 0, 0
    paths = [named.path for named in whole]
    before = sum(path in flags_of for path in paths[: paths.index(found[0].path)])
    return chosen, before, len(flags_of) - before - len(chosen)


def _check_stored(named: NamedLinear) -> None:
    if not isinstance(named.linear.weight, nn.Parameter):
        raise ValueError(f"the weight of {named.path} is computed, so no adapter could merge")


def add_lora(
    module: nn.Module, *, rank: int, alpha: float, targets: str | Iterable[str] = ALL_LINEAR
) -> None:
    """Give parallel linears under `module` a low-rank adapter, and freeze all other parameters.

    All ranks must call it, before DDP or FSDP2 and before the optimizer is built.

    Args:
        rank, alpha: each projection gains `alpha / rank * b @ a`. As in PEFT, an expert's gate
            and up share one pair, of twice the rank and alpha.
        targets: as PEFT's `target_modules`: "all-linear", a list of names such as "q_proj", or a
            regular expression for whole names. A module's own name, such as "qkv", takes all its
            parts, with a pair for each.
    """
    checks.check_integer("rank", rank)
    checks.check_number("alpha", alpha, 1e-30)

    def rank_and_alpha(named: NamedLinear) -> tuple[int, float]:
        return (2 * rank, 2 * alpha) if isinstance(named.linear, ExpertsGateUp) else (rank, alpha)

    add_adapters(module, targets, rank_and_alpha)


def add_adapters(
    module: nn.Module,
    targets: str | Iterable[str],
    rank_and_alpha: Callable[[NamedLinear], tuple[int, float]],
) -> None:
    """Do what `add_lora` does, with the rank and alpha that a function gives each linear."""
    found = named_linears(module)
    chosen, before, after = _choose_in_stage(module, found, targets)
    if adapted := [named for named in found if named.linear.lora is not None]:
        raise ValueError(f"{adapted[0].path} has an adapter already: merge_lora first")
    has_ddp = any(isinstance(inner, DistributedDataParallel) for inner in module.modules())
    if has_ddp or any(getattr(named.linear, FSDP_MARK, False) for named, _ in chosen):
        raise ValueError("call add_lora before DDP or FSDP2, which must know of the new parameters")
    for named, _ in chosen:
        _check_stored(named)
    if any(getattr(inner, "fp8_gate_up", False) for inner in module.modules()):
        raise ValueError("fp8_gate_up=True cannot take an adapter, which needs 16-bit inputs")
    module.requires_grad_(False)
    skip_seeds(before)
    for named, flags in chosen:
        kind = ExpertsLowRank if named.experts else LowRank
        named.linear.set_lora(kind(named.linear, named.parts, flags, *rank_and_alpha(named)))
    skip_seeds(after)


def merge_lora(module: nn.Module) -> None:
    """Add each adapter under `module` to its weight, and remove it. The weights stay frozen.

    All ranks must call it, FSDP2's too.
    """
    adapted = [named for named in named_linears(module) if named.linear.lora is not None]
    if not adapted:
        raise ValueError("module has no adapter to merge")
    list(entries(module))  # which takes back the copies that FSDP2 has gathered
    owners = Counter(p for inner in module.modules() for p in inner.parameters(recurse=False))
    for named in adapted:
        _check_stored(named)
        if owners[named.linear.weight] > 1:
            raise ValueError(
                f"the weight of {named.path} is tied to another module's, which a merge would "
                "change too: give it a copy of its own first"
            )
    for named in adapted:
        named.linear.lora.merge_into(named.linear.weight)
        named.linear.set_lora(None)
