"""Reads a Hugging Face model's config, and this rank's slices of its weights."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpnorm.hf import files
from tpnorm.hf.files import CONFIG, EMBEDDING, HEAD, INDEX, WEIGHTS
from tpnorm.hf.hub import resolve
from tpnorm.models.config import LlamaConfig, differences
from tpnorm.models.decoder import Decoder
from tpnorm.models.families import Family, family_of, from_hugging_face
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.parameters import as_slices, local_box
from tpnorm.parallel.state import Entry, entries
from tpnorm.torch_internals import unwrap

_FLOATS = ("F16", "BF16", "F32", "F64")
# In a model that also reads images: the language model's prefixes, as transformers has spelt them
# over time, and those of the rest.
_LANGUAGE_MODEL = re.compile(r"^(model\.)?language_model\.")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# With these overrides, a config that tpnorm cannot train as it is still describes the same model.
WITHOUT_DROPOUT = {"attention_dropout": 0.0, "router_jitter_noise": 0.0}


def read_config(
    source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> LlamaConfig:
    """Read a config.json, or the one in a folder. `overrides` replaces fields of the result."""
    path = Path(source) if Path(source).is_file() else Path(source) / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{source} has no {CONFIG}, so it is not a Hugging Face model")
    given = files.read_json(path)
    try:
        return from_hugging_face(given, overrides or {})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def find_config(name_or_path: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The path to give `read_config` for a file, a folder or a name on the hub."""
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        if path.suffix == ".json" and not path.is_dir():
            raise FileNotFoundError(f"there is no file {path}")
        return resolve(name_or_path, revision=revision, weights=False)
    if revision is not None:
        raise ValueError(f"revision is for models on the hub, but {path} is a file")
    return path


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():  # transformers also takes this before an index
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(
            f"{folder} has neither {WEIGHTS} nor {INDEX}. Pickled weights such as "
            "pytorch_model.bin are not read: convert them to safetensors"
        )
    paths = [folder / name for name in files.shard_names(folder / INDEX)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{folder} lacks {_listed(missing)}, which {INDEX} lists")
    return paths


def language_model_name(key: str) -> str | None:
    """What transformers' causal language model calls a stored tensor, if it has a use for it."""
    # Old files keep RoPE's frequencies, which the config determines.
    if key.endswith("rotary_emb.inv_freq") or _VISION.match(key):
        return None
    key = _LANGUAGE_MODEL.sub("", key)
    bare = key.startswith(("embed_tokens.", "layers.", "norm."))  # saved without a head
    return f"model.{key}" if bare else key


def open_file(path: Path, stack: ExitStack) -> dict[str, Any]:
    """The tensors of a safetensors file by key, unread: slicing one reads that slice."""
    safetensors = files.require("safetensors")
    try:
        file = stack.enter_context(safetensors.safe_open(path, "pt"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from None
    return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118


def open_tensors(folder: Path, stack: ExitStack) -> dict[str, Any]:
    """The unread tensors of the folder's language model, from all its files."""
    tensors = {}
    for path in _weight_files(folder):
        for key, tensor in open_file(path, stack).items():
            if (name := language_model_name(key)) is None:
                continue
            if name in tensors:
                raise ValueError(f"{name} is in {folder} twice, the second time in {path.name}")
            tensors[name] = tensor
    return tensors


def _listed(names: Iterable[str], most: int = 4) -> str:
    names = sorted(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _check_fit(folder: Path, tensors: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> None:
    problems = []
    if missing := shapes.keys() - tensors.keys():
        hint = " (tie_word_embeddings is false)" if missing == {HEAD} else ""
        problems.append(f"lacks {_listed(missing)}{hint}")
    if unexpected := tensors.keys() - shapes.keys():
        problems.append(f"has {_listed(unexpected)}, which the model does not")
    if problems:
        raise ValueError(f"{folder} {', and '.join(problems)}")
    for name, shape in shapes.items():
        found, dtype = tuple(tensors[name].get_shape()), tensors[name].get_dtype()
        if dtype not in _FLOATS:
            raise ValueError(f"{name} in {folder} is {dtype}; it must be one of {list(_FLOATS)}")
        if found != shape:
            raise ValueError(f"{name} in {folder} has shape {found}, but the config gives {shape}")


def _respelt(
    folder: Path, tensors: dict[str, Any], family: Family, stacked: bool
) -> dict[str, Any]:
    """The tensors under the names of `files.parts`. transformers reads two for Mixtral's MLPs."""
    respelt = {}
    for key, tensor in tensors.items():
        if (name := family.stored_name(key, stacked)) in respelt:
            raise ValueError(f"{name} is in {folder} twice, the second time as {key}")
        respelt[name] = tensor
    return respelt


def _read_experts(entry: Entry, box: tuple[slice, ...], sources: Sequence[Any]) -> Tensor:
    """Read `box` of the stacked experts, from each expert's projections one after the other."""
    count = len(sources) // entry.layout.shape[0]
    local = torch.empty(unwrap(entry.tensor).shape, dtype=entry.tensor.dtype, device="cpu")
    for slot, expert in zip(local, range(box[0].start, box[0].stop), strict=True):
        projections = sources[expert * count : (expert + 1) * count]
        slot.copy_(torch.cat([projection[...] for projection in projections])[box[1:]])
    return local


def read_local(entry: Entry, *sources: Any) -> Tensor:
    """Read this rank's shard of a parameter, and nothing else.

    `sources` are the unread tensors of its parts, such as q, k and v, or one that holds them all.
    """
    layout = entry.layout
    box = as_slices(local_box(entry.tensor, layout, entry.group))
    shape = unwrap(entry.tensor).shape
    if not shape.numel():
        return torch.empty(shape, device="cpu")
    if len(sources[0].get_shape()) < len(layout.shape):
        return _read_experts(entry, box, sources)
    if layout.packing is None:
        return sources[0][box]
    # Which row of the parts, one after the other, each local row is.
    row_dims = max(1, len(box) - 1)
    rows = layout.packing.interleave(torch.arange(layout.shape[0], device="cpu"))
    rows = rows.view(layout.stored_shape[:row_dims])[box[:row_dims]]
    local = torch.empty(shape, dtype=entry.tensor.dtype, device="cpu")
    first_row = 0
    for index, size in enumerate(layout.packing.parts):
        in_part = (rows >= first_row) & (rows < first_row + size)
        source, offset = (sources[index], first_row) if len(sources) > 1 else (sources[0], 0)
        wanted = rows[in_part] - offset
        first_row += size
        if wanted.numel():
            start, stop = int(wanted.min()), int(wanted.max()) + 1
            span = source[(slice(start, stop), *box[row_dims:])]
            local[in_part] = span[wanted - start].to(local)
    return local


def _is_untied_by(overrides: Mapping[str, Any], folder: Path) -> bool:
    """Whether the folder's embeddings are tied, and `overrides` gives the head a copy of them."""
    others = {name: value for name, value in overrides.items() if name != "tie_word_embeddings"}
    unties = overrides.get("tie_word_embeddings") is False
    return unties and read_config(folder, {**WITHOUT_DROPOUT, **others}).tie_word_embeddings


@torch.no_grad()
def load_weights(model: Decoder, folder: Path, overrides: Mapping[str, Any] | None = None) -> None:
    """Fill a `Llama`, also under FSDP2. All its ranks must call this; each reads only its slices.

    If the tensors, or the config with `overrides`, do not fit the model on any rank, all ranks
    raise and nothing is copied.
    """
    targets, peers = files.base_entries(model), Peers.of(model)
    with ExitStack() as stack:
        with peers.agreeing():
            tensors = open_tensors(folder, stack)
            config = read_config(folder, {**WITHOUT_DROPOUT, **(overrides or {})})
            family = family_of(files.read_json(folder / CONFIG))
            stacked = any(name.endswith(".experts.gate_up_proj") for name in tensors)
            tensors = _respelt(folder, tensors, family, stacked)
            of_all_stages = (
                () if model.stage is None else entries(Decoder(model._built_from, device="meta"))
            )
            parts = [files.parts(e, family, stacked=stacked) for e in (*of_all_stages, *targets)]
            shapes = {name: shape for of_entry in parts for name, shape in of_entry.items()}
            if EMBEDDING in tensors and _is_untied_by(overrides or {}, folder):
                tensors.setdefault(HEAD, tensors[EMBEDDING])
            if HEAD not in shapes and HEAD in tensors:  # a tied weight may have either name
                tensors.setdefault(EMBEDDING, tensors[HEAD])
                shapes[HEAD] = shapes[EMBEDDING]
            _check_fit(folder, tensors, shapes)
            if model._built_from.tie_word_embeddings and HEAD in tensors:
                tied = next(e for e in targets if EMBEDDING in files.parts(e, family))
                if not read_local(tied, tensors[HEAD]).equal(read_local(tied, tensors[EMBEDDING])):
                    raise ValueError(
                        f"tie_word_embeddings is true, but {HEAD} in {folder} differs from "
                        f"{EMBEDDING}: set it to false to keep both"
                    )
            if theirs := differences(config, model._built_from):
                raise ValueError(
                    f"the weights in {folder} are for {theirs}, but the model has "
                    f"{differences(model._built_from, config)}: if you mean that, pass the "
                    "model's values in `overrides`"
                )
        with peers.agreeing():
            for entry in targets:
                sources = [tensors[name] for name in files.parts(entry, family, stacked=stacked)]
                unwrap(entry.tensor).copy_(read_local(entry, *sources))
