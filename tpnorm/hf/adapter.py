"""Saves and loads low-rank adapters in PEFT's format."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tpnorm.hf import adapter_experts, export, files, pretrained
from tpnorm.hf.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, EMBEDDING, HEAD
from tpnorm.hf.hub import NameOrDir
from tpnorm.hf.stages import Stages
from tpnorm.models.adapters import ALL_LINEAR, NamedLinear, add_adapters, ends_with, named_linears
from tpnorm.models.config import differences
from tpnorm.models.decoder import Decoder
from tpnorm.ops.checks import check_integer, check_number
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.pipelining import PPGroup
from tpnorm.parallel.state import Entry, full_state_dict, load_full_state_dict
from tpnorm.torch_internals import unwrap

_PREFIX = "base_model.model."  # of every key in PEFT's files
_PAIR = re.compile(r"(.+)\.lora_([AB])\.weight")
# The settings that tpnorm honours, that must agree with the tensors' names, or that change nothing.
_ACCEPTED = {
    *("peft_type", "r", "lora_alpha", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *adapter_experts.SETTINGS,
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}
# Any other setting must be off, or have one of these values. Other initialisers change the base.
_HARMLESS = {
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "nora", "orthogonal"),
}


class BaseModel(NamedTuple):
    """The pretrained model that an adapter is for, as long as the weights have `checksums`."""

    name_or_path: str | None = None
    revision: str | None = None
    reads_images: bool = False  # then transformers has the layers under another prefix
    checksums: tuple[int, ...] = ()

    def module_name(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1) if self.reads_images else name


def _checksums(model: Decoder) -> tuple[int, ...]:
    """The sum of each weight's bfloat16 bits, which neither sharding nor that cast changes."""
    entries, own = files.base_entries(model), []
    for entry in entries:
        local = unwrap(entry.tensor).detach().flatten()
        pieces = local.split(2**24)  # the sums make copies in 64 bits
        own.append((int(sum(p.bfloat16().view(torch.int16).sum() for p in pieces)), len(local)))
    totals = torch.tensor(Peers.of(model).gather(own), device="cpu").sum(0).tolist()
    sizes = [math.prod(entry.layout.shape) for entry in entries]
    # Some elements are on several ranks, and `count` says how often each was added.
    return tuple(total * size // count for (total, count), size in zip(totals, sizes, strict=True))


def describe_base(model: Decoder, folder: Path, name: str | None) -> BaseModel:
    """Describe a model that was just loaded from `folder`, unless overrides made it another."""
    if name is None or Path(name).expanduser() == folder:
        name = str(folder.resolve())
    checksums = _checksums(model)
    with suppress(ValueError):  # from a config that only the overrides made acceptable
        config = pretrained.read_config(folder, pretrained.WITHOUT_DROPOUT)
        if not differences(config, model._built_from):
            reads_images = files.read_json(folder / CONFIG)["model_type"] != config.model_type
            return BaseModel(name, reads_images=reads_images, checksums=checksums)
    return BaseModel()


def _pair_names(named: NamedLinear) -> list[str]:
    """PEFT's names for the projections of a linear that have a pair of matrices, A and B."""
    adapted = named.linear.lora.adapted
    if len(adapted) != len(named.names):
        raise ValueError(
            f"PEFT has one pair for {named.names[0]}, but the model has one for each part of it: "
            "call add_lora on the whole model, and choose layers with targets"
        )
    return [name for name, has in zip(named.names, adapted, strict=True) if has]


def _adapted(model: Decoder) -> list[NamedLinear]:
    return [named for named in named_linears(model) if named.linear.lora is not None]


def _settings_by_projection(model: Decoder) -> dict[str, tuple[int, float] | None]:
    """Each projection's rank and alpha, if it has a pair. It raises if anything else trains."""
    adapted = _adapted(model)
    in_adapters = {id(p) for named in adapted for p in named.linear.lora.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in in_adapters:
            raise ValueError(
                f"{name} trains too, and an adapter would lose that: use merge_lora and "
                "save_pretrained"
            )
    found: dict[str, Any] = {name: None for named in named_linears(model) for name in named.names}
    for named in adapted:
        found |= dict.fromkeys(
            _pair_names(named), (named.linear.lora.rank, named.linear.lora.alpha)
        )
    return found


def _config_fields(
    everywhere: dict[str, tuple[int, float] | None], base: BaseModel
) -> dict[str, Any]:
    """The fields of adapter_config.json, for the result of `_settings_by_projection`."""
    settings = {name: pair for name, pair in everywhere.items() if pair is not None}
    names = list(settings)
    kinds = {name.rpartition(".")[2] for name in names}
    # Short targets such as "q_proj" would take in every layer's, and a vision tower's.
    by_kind = names == [name for name in everywhere if name.rpartition(".")[2] in kinds]
    by_kind &= not base.reads_images
    targets = {"target_modules": sorted(kinds) if by_kind else list(map(base.module_name, names))}
    if any(map(adapter_experts.is_stacked, everywhere)):
        targets = adapter_experts.target_fields(names, everywhere)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name_or_path,
        "revision": base.revision,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        **adapter_experts.settings_fields(settings),
        **targets,
    }


def _tensors(
    adapted: list[NamedLinear], base: BaseModel, dtype: torch.dtype | None
) -> dict[str, Tensor]:
    tensors, names = {}, {name for named in adapted for name in _pair_names(named)}
    for named in adapted:
        lora = named.linear.lora
        whole = full_state_dict(lora)
        a, b = whole["a"], whole["b"]
        if named.experts:
            a, b = adapter_experts.flattened(a, b)
        pieces = {"A": a.chunk(sum(lora.adapted)), "B": b.split(lora.adapted_rows)}
        for letter, of_pairs in pieces.items():
            for name, piece in zip(_pair_names(named), of_pairs, strict=True):
                module = base.module_name(adapter_experts.stored_module(name, names))
                key = f"{_PREFIX}{module}.lora_{letter}.weight"
                tensors[key] = piece.to("cpu", dtype, copy=True)
    return tensors


def save(
    model: Any,
    directory: NameOrDir,
    dtype: torch.dtype | None,
    tokenizer_from: NameOrDir | None,
    run_id: str | None = None,
    *,
    other_stages: Sequence[Decoder] = (),
    pp_group: PPGroup = None,
) -> None:
    """See `Llama.save_adapter`. The trainer knows its own files again by `run_id`."""
    stages = Stages(model, other_stages, pp_group)
    peers, base, models = stages.peers, model._adapter_base, cast(list[Any], stages.models)
    has_changed = any([_checksums(stage) != stage._adapter_base.checksums for stage in models])
    if any(stages.gather(has_changed)):  # as after a merge, or after training those weights
        base = BaseModel()
    adapted = [named for stage in models for named in _adapted(stage)]
    if not any(stages.gather(bool(adapted))):
        raise ValueError("the model has no adapter to save: call add_lora")
    with peers.agreeing():
        export.check_arguments(directory, dtype)
        own = [_settings_by_projection(stage) for stage in models]
    fields = _config_fields(stages.merge(own), base)
    tensors = stages.collect(_tensors(adapted, base, dtype))
    with (
        export.staging(peers, directory, ADAPTER_CONFIG, fields, tokenizer_from) as new,
        peers.agreeing(),
    ):
        if peers.first:
            export.write_tensors(new / ADAPTER_WEIGHTS, tensors, run_id)


def _read_settings(path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}, so it is not a PEFT adapter")
    fields = {**files.read_json(path), **overrides}
    if fields.get("peft_type") != "LORA":
        raise ValueError(f"{path}: peft_type must be 'LORA', got {fields.get('peft_type')!r}")
    for name, value in fields.items():
        if value and name not in _ACCEPTED and value not in _HARMLESS.get(name, ()):
            hint = ". To go on without, pass overrides={'lora_dropout': 0}"
            raise ValueError(
                f"{path} sets {name}={value!r}, which tpnorm does not support"
                + (hint if name == "lora_dropout" else "")
            )
    for name, kind in zip(adapter_experts.SETTINGS, (list, dict, dict), strict=True):
        if not isinstance(fields.get(name) or kind(), kind):
            raise ValueError(f"{path}: {name} must be a {kind.__name__}, got {fields[name]!r}")
    check_integer(f"r in {path}", fields.setdefault("r", 8))
    check_number(f"lora_alpha in {path}", fields.setdefault("lora_alpha", 8), 1e-30)
    return fields


class SavedAdapter(NamedTuple):
    """The arguments of `add_lora` that a saved adapter needs, and the base that it names."""

    rank: int
    alpha: float
    targets: list[str]
    base_name: str | None


def _rank_and_alpha(fields: Mapping[str, Any], name: str | None = None) -> tuple[int, float]:
    """The adapter's own rank and alpha, or those of the projection `name`."""
    rank, alpha = fields["r"], fields["lora_alpha"]
    if name is not None and adapter_experts.is_stacked(name):
        rank = adapter_experts.patterned(name, fields.get("rank_pattern"), rank)
        alpha = adapter_experts.patterned(name, fields.get("alpha_pattern"), alpha)
        check_integer("each of rank_pattern", rank)
        check_number("each of alpha_pattern", alpha, 1e-30)
    if fields.get("use_rslora"):  # whose scale is alpha / sqrt(rank)
        alpha *= rank**0.5
    return rank, alpha


def describe_saved(folder: Path, overrides: Mapping[str, Any]) -> SavedAdapter:
    """Describe the adapter in `folder`, without a model, and without reading its values."""
    fields, path = _read_settings(folder / ADAPTER_CONFIG, overrides), folder / ADAPTER_WEIGHTS
    with ExitStack() as stack:
        keys = [key.removeprefix(_PREFIX) for key in _open_weights(path, stack)]
    pairs = (_PAIR.fullmatch(pretrained.language_model_name(key) or "") for key in keys)
    targets = sorted({adapter_experts.projection_in(pair[1], fields) for pair in pairs if pair})
    if not targets:
        raise ValueError(f"{path} lacks lora_A or lora_B of any linear")
    return SavedAdapter(*_rank_and_alpha(fields), targets, fields.get("base_model_name_or_path"))


def _open_weights(path: Path, stack: ExitStack) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}. Pickled weights are not read")
    return pretrained.open_file(path, stack)


def _is_named(module: str, names: str | list[str]) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(ends_with(module, name) for name in names)


def _excluding_setting(module: str, fields: Mapping[str, Any]) -> str | None:
    """The setting under which PEFT would leave this module's stored pair unused, if any."""
    targets, layers = fields.get("target_modules") or ALL_LINEAR, fields.get("layers_to_transform")
    if _is_named(module, fields.get("exclude_modules") or []):
        return "exclude_modules"
    if isinstance(targets, str):
        return None if targets == ALL_LINEAR or _is_named(module, targets) else "target_modules"
    if not _is_named(module, targets):
        return "target_modules"
    layers = [layers] if isinstance(layers, int) else layers
    if not layers or module in targets or any(f".layers.{layer}." in module for layer in layers):
        return None
    return "layers_to_transform"


def _check_patterns(path: Path, name: str, fields: Mapping[str, Any]) -> None:
    for setting, plain in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
        own = adapter_experts.patterned(name, fields.get(setting), fields[plain])
        if own != fields[plain] and not adapter_experts.is_stacked(name):
            raise ValueError(
                f"{path.with_name(ADAPTER_CONFIG)} sets {setting}={fields[setting]!r}, which "
                f"tpnorm supports only for experts, and not for {name}"
            )


def _is_unchanged(entry: Entry, stored: Any) -> bool:
    """Whether a stored tensor is this rank's weight, once one is rounded to the other's dtype."""
    if tuple(stored.get_shape()) != entry.layout.shape:
        return False
    theirs, ours = pretrained.read_local(entry, stored), unwrap(entry.tensor).cpu()
    return ours.equal(theirs.to(ours.dtype)) or theirs.equal(ours.to(theirs.dtype))


def _read_pairs(
    path: Path, model: Decoder, fields: Mapping[str, Any], stack: ExitStack
) -> dict[str, dict[str, Tensor]]:
    """A and B by the projection's name, once all are seen to fit the model and the settings.

    For a stage they are those of the whole model.
    """
    whole = model if model.stage is None else Decoder(model._built_from, device="meta")
    weights = {entry.name: entry for entry in files.base_entries(model)}
    embedding = weights.get("embedding.weight")
    head = embedding if model._built_from.tie_word_embeddings else weights.get("head.weight")
    tables = {EMBEDDING: embedding, HEAD: head}
    shapes = {}
    for named in named_linears(whole):
        for name, rows in zip(named.names, named.parts, strict=True):
            inner = _rank_and_alpha(fields, name)[0] * (named.experts or 1)
            shapes[name] = {"A": (inner, named.linear.in_features), "B": (rows, inner)}
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, stored in _open_weights(path, stack).items():
        in_model = pretrained.language_model_name(key.removeprefix(_PREFIX))
        if in_model is None:  # a vision tower has no part in the results for text
            continue
        if in_model in tables:  # from PEFT's save_embedding_layers. Another stage may have it
            if (table := tables[in_model]) is None or _is_unchanged(table, stored):
                continue
            raise ValueError(
                f"{key} in {path} differs from the model's, and an adapter here cannot change the "
                "base: merge it with PEFT's merge_and_unload, and load that model"
            )
        match = _PAIR.fullmatch(in_model)
        if not match or (name := adapter_experts.projection_in(match[1], fields)) not in shapes:
            raise ValueError(f"{path} has {key}, which is no LoRA pair of a layer's linear")
        if adapter_experts.parameter_name(name) is None:
            setting = _excluding_setting(key.removeprefix(_PREFIX).rsplit(".", 2)[0], fields)
        else:
            setting = None if adapter_experts.is_targeted(name, fields) else "target_parameters"
        if setting is not None:
            raise ValueError(
                f"{path} has {key}, which {setting}={fields.get(setting)!r} leaves out"
            )
        _check_patterns(path, name, fields)
        tensor = stored[...].clone()
        if (wanted := shapes[name][match[2]]) != tensor.shape or not tensor.is_floating_point():
            raise ValueError(
                f"{key} in {path} is {tensor.dtype} of shape {tuple(tensor.shape)}, but with "
                f"r={_rank_and_alpha(fields, name)[0]} the model needs floats of shape {wanted}"
            )
        pairs.setdefault(name, {})[match[2]] = tensor
    halves = [name for name, pair in pairs.items() if len(pair) < 2]
    if halves or not pairs:
        raise ValueError(
            f"{path} lacks lora_A or lora_B of {halves[0] if halves else 'any linear'}"
        )
    return pairs


def load(model: Decoder, directory: NameOrDir, overrides: Mapping[str, Any] | None) -> None:
    """See `Llama.load_adapter`."""
    folder, adapted = Path(directory).expanduser(), _adapted(model)
    with Peers.of(model).agreeing(), ExitStack() as stack:
        fields = _read_settings(folder / ADAPTER_CONFIG, overrides or {})
        pairs = _read_pairs(folder / ADAPTER_WEIGHTS, model, fields, stack)
        wanted = pairs.keys() & {name for named in named_linears(model) for name in named.names}
        if differing := adapted and {n for s in adapted for n in _pair_names(s)} ^ wanted:
            raise ValueError(f"only one of the model and {folder} adapts {min(differing)}")
        for named in adapted:
            rank, alpha = _rank_and_alpha(fields, named.names[0])
            if (had := named.linear.lora.rank) != rank:
                raise ValueError(f"{folder} has r={rank}, but the model's adapter has rank {had}")
            if (had := named.linear.lora.alpha) != alpha:
                raise ValueError(f"{folder} needs alpha={alpha}, but the model's adapter has {had}")
    if not adapted:
        with torch.random.fork_rng(devices=[]):
            add_adapters(model, list(pairs), lambda named: _rank_and_alpha(fields, named.names[0]))
    for named in _adapted(model):
        own = [pairs[name] for name in _pair_names(named)]
        a, b = (torch.cat([pair[letter] for pair in own]) for letter in "AB")
        if named.experts:
            a, b = adapter_experts.by_expert(a, b, named.experts)
        load_full_state_dict(named.linear.lora, {"a": a, "b": b})
