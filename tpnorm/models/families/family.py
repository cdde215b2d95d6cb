"""What describes a family, and the parts that several descriptions share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpnorm.models.config import FULL, SLIDING

Fields = dict[str, Any]

# transformers' names for tpnorm's modules. A module with several names has one weight, which is the
# concatenation of theirs along the rows.
_OUTER_MODULES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
LAYER_MODULES: Mapping[str, tuple[str, ...]] = {
    "attention.add_norm": ("input_layernorm",),
    "attention.sublayer.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.sublayer.q_norm": ("self_attn.q_norm",),
    "attention.sublayer.k_norm": ("self_attn.k_norm",),
    "attention.sublayer.out": ("self_attn.o_proj",),
    "mlp.add_norm": ("post_attention_layernorm",),
    "mlp.sublayer.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.sublayer.down": ("mlp.down_proj",),
    "mlp.sublayer.router": ("mlp.gate",),
    "mlp.sublayer.shared.gate_up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "mlp.sublayer.shared.down": ("mlp.shared_expert.down_proj",),
    "mlp.sublayer.shared_gate": ("mlp.shared_expert_gate",),
}
POST_NORM_MODULES: Mapping[str, tuple[str, ...]] = {
    **LAYER_MODULES,
    "attention.post_norm": ("post_attention_layernorm",),
    "mlp.add_norm": ("pre_feedforward_layernorm",),
    "mlp.post_norm": ("post_feedforward_layernorm",),
}


class Refusal(NamedTuple):
    """A field of config.json that tpnorm cannot honour."""

    meaning: str  # what it asks for
    harmless: Any = None  # the one value that it may have, besides null


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one of transformers' models differs from its Llama."""

    model_type: str
    architecture: str
    # The fields of `LlamaConfig` that its config.json has, besides those that all have.
    fields: tuple[str, ...] = ()
    # The fields that it has under another name, as {tpnorm's name: its own}.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # The fields of `LlamaConfig` that are fixed in this family, and so absent from its config.json.
    implied: Mapping[str, Any] = field(default_factory=dict)
    # Its config.json's defaults, where they are not Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    refused: Mapping[str, Refusal] = field(default_factory=dict)
    # What an `auto_map` may name: code that transformers has taken in, and runs in its place.
    adopted_code: tuple[str, ...] = ()
    layer_modules: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: LAYER_MODULES)
    # In files that store the experts one by one: the name of a sparse layer's MLP, and those of
    # each expert's projections.
    sparse_mlp: str = "mlp"
    expert_modules: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}
    )

    # For what no table can say. `read` respells config.json as `LlamaConfig` does, and `write` is
    # the way back. Both edit the fields in place, and raise a ValueError for what they cannot say.
    read: Callable[[Fields], None] = lambda fields: None
    write: Callable[[Fields], None] = lambda fields: None

    def module_names(self, name: str) -> list[str]:
        """transformers' names for a module of the decoder, such as `layers.0.mlp.sublayer.down`.

        `qkv` and `gate_up` have one for each part, or a single one where the family fuses them too.
        A module that transformers lacks has none.
        """
        if name in _OUTER_MODULES:
            return [_OUTER_MODULES[name]]
        match = re.fullmatch(r"(layers\.\d+)\.(.+)", name)
        if not match or match[2] not in self.layer_modules:
            return []
        return [f"model.{match[1]}.{module}" for module in self.layer_modules[match[2]]]

    def stacked_name(self, name: str) -> str:
        """transformers' name for all experts' weight of a sparse layer's `gate_up` or `down`."""
        layer, _, module = name.rpartition(".mlp.sublayer.")
        return f"model.{layer}.mlp.experts.{module}_proj"

    def expert_names(self, name: str, expert: int) -> list[str]:
        """The names of one expert's modules within a sparse layer's `gate_up` or `down`."""
        layer, _, module = name.rpartition(".mlp.sublayer.")
        prefix = f"model.{layer}.mlp.experts.{expert}"
        return [f"{prefix}.{projection}" for projection in self.expert_modules[module]]

    def stored_name(self, name: str, stacked: bool) -> str:
        """Spell a tensor's name as a file does whose experts are `stacked`, or are one by one."""
        wanted = "mlp" if stacked else self.sparse_mlp
        return name.replace(f".{self.sparse_mlp}.", ".mlp.").replace(".mlp.", f".{wanted}.")


def layer_types(sliding: list[bool]) -> list[str]:
    return [SLIDING if is_sliding else FULL for is_sliding in sliding]


def check_whole_heads(fields: Fields) -> None:
    """Some of transformers' configs insist that the heads divide the width, despite `head_dim`."""
    if fields["hidden_size"] % fields["num_attention_heads"]:
        raise ValueError("num_attention_heads must divide hidden_size")
