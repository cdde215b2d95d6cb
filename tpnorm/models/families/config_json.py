"""Translates between `LlamaConfig` and a config.json, by the description of its family."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpnorm.models.config import (
    FULL,
    ORIGINAL_CONTEXT,
    SLIDING,
    LlamaConfig,
    check_size,
    differences,
)
from tpnorm.models.families.family import Family, Fields, Refusal, layer_types
from tpnorm.models.families.gemma3 import GEMMA3, text_model
from tpnorm.models.families.llama import LLAMA, MISTRAL
from tpnorm.models.families.moe import MIXTRAL, OLMOE, QWEN2_MOE, QWEN3_MOE
from tpnorm.models.families.olmo2 import OLMO2
from tpnorm.models.families.phi3 import PHI3
from tpnorm.models.families.qwen import QWEN2, QWEN3
from tpnorm.models.families.smollm3 import SMOLLM3
from tpnorm.ops.rotary.frequencies import SCALING_KEYS

# In the order in which an export tries them.
_DENSE = (LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, PHI3, OLMO2, GEMMA3)
_SPARSE = (MIXTRAL, QWEN2_MOE, QWEN3_MOE, OLMOE)
FAMILIES = {family.model_type: family for family in (*_DENSE, *_SPARSE)}
# For each multimodal model, the function that takes the language model's config out of its own.
_MULTIMODAL = {"gemma3": text_model}

# What transformers reads in every family.
_COMMON = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "max_position_embeddings",
    "initializer_range",
    "rms_norm_eps",
    "use_cache",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "tie_word_embeddings",
    "attention_dropout",
    "rope_theta",
    "rope_scaling",
)
# Refused in every family that does not list them among its `fields`.
_REFUSED = {
    "quantization_config": Refusal("quantized weights", harmless={}),
    "per_layer_config": Refusal("layers of different shapes", harmless={}),
    "transformers_weights": Refusal("a weights file of another name"),
    "partial_rotary_factor": Refusal("RoPE on a part of each head", harmless=1),
    "rope_interleaved": Refusal("RoPE on neighbouring columns", harmless=False),
    "is_causal": Refusal("bidirectional attention", harmless=True),
}
# The entries of an `auto_map` that build the language model.
_MODEL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")


def family_of(given: Mapping[str, Any]) -> Family:
    """The family of the language model that the fields of a config.json describe."""
    name = given.get("model_type")
    if not isinstance(name, str) or name not in (*FAMILIES, *_MULTIMODAL):
        raise ValueError(
            f"model_type must be one of {[*FAMILIES, *_MULTIMODAL]}, got {name!r}. To train any "
            "other model, load it with transformers and call tpnorm.parallelize on it: see "
            "docs/transformers.md"
        )
    return FAMILIES[name] if name in FAMILIES else family_of(_MULTIMODAL[name](given))


def from_hugging_face(given: Mapping[str, Any], overrides: Mapping[str, Any]) -> LlamaConfig:
    """The config of the model that transformers builds from the fields of a config.json.

    What transformers ignores is ignored, and what tpnorm cannot compute is refused. `overrides`
    replaces fields of the result.
    """
    family = family_of(given)
    _check_refused(given, family)
    if given["model_type"] in _MULTIMODAL:
        return from_hugging_face(_MULTIMODAL[given["model_type"]](given), overrides)

    known = {"num_hidden_layers": LlamaConfig.num_hidden_layers, **family.defaults, **given}
    known["num_hidden_layers"] = overrides.get("num_hidden_layers", known["num_hidden_layers"])
    check_size("num_hidden_layers", known["num_hidden_layers"])  # `read` may list the layers
    family.read(known)
    spellings = {name: family.renamed.get(name, name) for name in (*_COMMON, *family.fields)}
    fields = {ours: known[theirs] for ours, theirs in spellings.items() if theirs in known}
    fields |= {**family.implied, "model_type": family.model_type}
    _read_rope(known, fields)
    _check_refused(fields, family)  # one of them may have been among RoPE's parameters
    if "rope_parameters" in overrides:
        fields["rope_scaling"] = None
    config = LlamaConfig(**{**fields, **overrides})

    original = known.get(ORIGINAL_CONTEXT)  # transformers prefers this one
    within = (config.rope_scaling or {}).get(ORIGINAL_CONTEXT)
    if original is not None and within not in (None, original):
        raise ValueError(f"{ORIGINAL_CONTEXT} is {original}, but {within} among RoPE's parameters")
    if "layer_types" not in family.fields and given.get("layer_types") is not None:
        kind = FULL if config.sliding_window is None else SLIDING
        if given["layer_types"] != [kind] * config.num_hidden_layers:
            raise ValueError(
                f"layer_types must be {kind!r} for every layer of this {family.model_type} model"
            )
    return config


def _check_refused(given: Mapping[str, Any], family: Family) -> None:
    for name, (meaning, harmless) in {**_REFUSED, **family.refused}.items():
        if name not in family.fields and given.get(name) not in (None, harmless):
            raise ValueError(
                f"{name} asks for {meaning}, which tpnorm does not support in a "
                f"{family.model_type} model"
            )
    if (auto_map := given.get("auto_map")) and not _names_adopted_code(auto_map, family):
        raise ValueError("auto_map asks for the model's own code, which tpnorm does not support")


def _names_adopted_code(auto_map: Any, family: Family) -> bool:
    if not family.adopted_code or not isinstance(auto_map, Mapping):
        return False
    # A fine-tuned model names its base's code as "owner/base--module.Class".
    classes = [
        str(auto_map[name]).rpartition("--")[2] for name in _MODEL_CLASSES if name in auto_map
    ]
    return all(name in family.adopted_code for name in classes)


def _read_rope(known: Fields, fields: Fields) -> None:
    """Bring RoPE to the old spelling, in which an override can replace one part of it."""
    scaling, parameters = known.get("rope_scaling"), known.get("rope_parameters")
    if parameters and scaling and scaling != parameters:
        raise ValueError("give rope_parameters or rope_scaling, not both")
    name, rope = ("rope_parameters", parameters) if parameters else ("rope_scaling", scaling)
    if rope is not None and not isinstance(rope, Mapping):
        raise TypeError(f"{name} must be a dict, got {type(rope).__name__}")
    rope = dict(rope or {})
    for name in ("rope_theta", "partial_rotary_factor"):
        if (value := rope.pop(name, None)) is not None:
            fields[name] = value
    if rope and known.get(ORIGINAL_CONTEXT) is not None:
        rope.setdefault(ORIGINAL_CONTEXT, known[ORIGINAL_CONTEXT])
    if types := rope.keys() & {"rope_type", "type"}:  # transformers ignores such as attn_factor
        rope = {key: value for key, value in rope.items() if key in types | SCALING_KEYS}
    fields["rope_scaling"] = rope or None


def _write(config: LlamaConfig, family: Family) -> Fields:
    # RoPE is in the old spelling, which old and new readers both understand.
    names = (*_COMMON, *family.fields)
    fields = {family.renamed.get(name, name): getattr(config, name) for name in names}
    if config.rope_scaling is not None:  # the oldest readers look for `type`
        fields["rope_scaling"] = {**config.rope_scaling, "type": config.rope_scaling["rope_type"]}
    if "layer_types" in fields:
        windows = config.sliding_windows()
        fields["layer_types"] = layer_types([window is not None for window in windows])
    family.write(fields)
    return {"architectures": [family.architecture], "model_type": family.model_type, **fields}


def to_hugging_face(config: LlamaConfig) -> Fields:
    """The fields of a config.json that reads back as a model with the logits of `config`'s.

    Its family is `config.model_type` if that can express the config, and else the first that can.
    """
    config, reasons = dataclasses.replace(config), []  # checks the fields that were assigned to
    candidates = [family.model_type for family in (_SPARSE if config.sparse_layers() else _DENSE)]
    for name in dict.fromkeys([config.model_type, *candidates]):
        try:
            fields = _write(config, FAMILIES[name])
            if lost := differences(config, from_hugging_face(fields, {})):
                raise ValueError(f"it cannot have {lost}")
            return fields
        except ValueError as error:
            reasons.append(f"{name}: {error}")
    raise ValueError(f"no model of transformers has this config. {'; '.join(reasons)}")
