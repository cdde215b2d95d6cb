"""The logical matrices of transformers' models, which only their names tell."""

import re

from torch import Tensor, nn

from tpnorm.torch_internals import parameter_slots

ROUTERS = ("gate", "router", "shared_expert_gate")  # the names of linears that AdamW takes
_FUSED = re.compile(r"qkv|query_key_value|c_attn|W_pack|gate_up", re.IGNORECASE)


def is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers") for kind in type(module).__mro__)


def parts_of_linear(parent: nn.Module, name: str, rows: int) -> tuple[int, ...] | None:
    """Return the rows of each matrix in the linear `name`, or None if their order is unknown."""
    config = getattr(parent, "config", None)
    if name == "gate_up_proj":
        return (rows // 2,) * 2
    if name == "qkv_proj" and config and hasattr(config, "num_key_value_heads"):
        keys = rows // (config.num_attention_heads // config.num_key_value_heads + 2)
        return rows - 2 * keys, keys, keys
    return None if _FUSED.search(name) else (rows,)


def stacked_experts(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own parameters that have a matrix for each expert, by name."""
    if "Experts" not in type(module).__name__:
        return {}
    return {k: p for k, p in parameter_slots(module).items() if p is not None and p.dim() == 3}


def parts_of_experts(name: str, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """Like `parts_of_linear`, given the whole shapes of a module's `stacked_experts`."""
    if shapes.keys() != {"gate_up_proj", "down_proj"}:
        return None
    experts, hidden, ffn = shapes["down_proj"]
    if shapes["gate_up_proj"] != (experts, 2 * ffn, hidden):  # transposed, as in gpt-oss
        return None
    return (ffn, ffn) if name == "gate_up_proj" else (hidden,)
