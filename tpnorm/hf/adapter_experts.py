"""How PEFT stores the pairs of a router and of stacked experts.

transformers keeps these weights as bare parameters, so PEFT reaches them through its
`target_parameters`. Only the experts' pairs may have another rank and alpha than the rest.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from tpnorm.models.adapters import ends_with

SETTINGS = ("target_parameters", "rank_pattern", "alpha_pattern")
# In the order in which PEFT wraps them, one wrapper around the other.
_GATE_UP, _DOWN = "gate_up_proj", "down_proj"
_INNER = ".base_layer"
Setting = tuple[int, float]  # a rank and an alpha


def is_stacked(name: str) -> bool:
    return name.endswith((f".experts.{_GATE_UP}", f".experts.{_DOWN}"))


def parameter_name(name: str) -> str | None:
    """Return how `target_parameters` names a projection, or None if that is an `nn.Linear`."""
    if name.endswith(".mlp.gate"):
        return f"{name}.weight"
    return name if is_stacked(name) else None


def is_targeted(name: str, fields: Mapping[str, Any]) -> bool:
    """Whether the `target_parameters` among an adapter's `fields` name this projection."""
    parameter, targets = parameter_name(name) or "", fields.get("target_parameters") or ()
    return any(ends_with(parameter, target) for target in targets)


def stored_module(name: str, adapted: Collection[str]) -> str:
    """Return the module under which PEFT stores the pair of one of the `adapted` projections."""
    if not is_stacked(name):
        return name
    experts, _, kind = name.rpartition(".")
    return experts + _INNER if kind == _GATE_UP and f"{experts}.{_DOWN}" in adapted else experts


def projection_in(module: str, fields: Mapping[str, Any]) -> str:
    """Return the projection whose pair an adapter with these `fields` stores under `module`."""
    names = [f"{module.removesuffix(_INNER)}.{kind}" for kind in (_GATE_UP, _DOWN)]
    adapted = [name for name in names if is_targeted(name, fields)]
    return next((name for name in adapted if stored_module(name, adapted) == module), module)


def flattened(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Turn `[experts, rank, in]` and `[experts, out, rank]` into PEFT's two matrices."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous()


def by_expert(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Undo `flattened`."""
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def patterned(name: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """Return the value of the first of a `rank_pattern` or `alpha_pattern` that fits `name`."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", parameter_name(name) or name):
            return value
    return default


def settings_fields(settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Return the fields of adapter_config.json that give each projection its rank and alpha."""
    kinds: dict[str, set[Setting]] = {}
    for name, setting in settings.items():
        kinds.setdefault(name.rpartition(".")[2] if is_stacked(name) else "", set()).add(setting)
    for found in kinds.values():
        if len(found) > 1:
            raise ValueError(f"the adapters must have one rank and alpha, got {sorted(found)}")
    of_kind = {kind: setting for kind, (setting,) in kinds.items()}
    fused = of_kind.get(_GATE_UP, (0, 0))
    rank, alpha = of_kind.get("") or of_kind.get(_DOWN) or (-(-fused[0] // 2), fused[1] / 2)
    fields: dict[str, Any] = {"r": rank, "lora_alpha": _shortest(alpha)}
    for kind, (own_rank, own_alpha) in of_kind.items():
        if (own_rank, own_alpha) != (rank, alpha):
            pattern = rf".*\.{kind}" if kind == _GATE_UP else rf".*\.experts\.{kind}"
            fields.setdefault("rank_pattern", {})[pattern] = own_rank
            fields.setdefault("alpha_pattern", {})[pattern] = _shortest(own_alpha)
    return fields


def _shortest(alpha: float) -> float:
    return int(alpha) if alpha == int(alpha) else alpha


def target_fields(names: list[str], everywhere: Collection[str]) -> dict[str, list[str]]:
    """Return `target_modules` and `target_parameters` for the adapted `names` of a sparse model.

    PEFT reads a short name such as `up_proj` as the experts' too, and then sets their rank itself.
    So the MLPs' linears go by their whole names.
    """
    left_out = {name.rpartition(".")[2] for name in set(everywhere) - set(names)}
    modules, parameters = set(), set()
    for name in names:
        kind, parameter = name.rpartition(".")[2], parameter_name(name)
        if parameter is not None:
            parameters.add(parameter if kind in left_out else parameter.rpartition(".mlp.")[2])
        else:
            modules.add(name if kind in left_out or ".mlp." in name else kind)
    return {"target_modules": sorted(modules), "target_parameters": sorted(parameters)}
