"""The files of a Hugging Face model folder, and the names of the tensors in them."""

import errno
import importlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tpnorm.layers.lora import LowRank
from tpnorm.models.families import FAMILIES, Family
from tpnorm.parallel.state import Entry, entries

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATES = "additional_chat_templates"  # a folder
# What goes with a model besides its config and weights, as glob patterns.
COMPANIONS = (
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    "tokenizer.[0-9]*.json",  # for one version of transformers
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    f"{CHAT_TEMPLATES}/*.jinja",
    # The vocabulary, in the formats that came before tokenizer.json or stand beside it.
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_NEEDED_BY = {"hf": "Hugging Face models need", "data": "This data needs", "wandb": "--wandb needs"}
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def require(package: str, extra: str = "hf") -> Any:
    """Import an optional package, or raise an ImportError that names the extra that has it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{_NEEDED_BY[extra]} {package.partition('.')[0]}, which is in the `{extra}` extra: "
            f"pip install 'tpnorm[{extra}]'"
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` if the disk fills up in the block. Python names a file only when `open` fails."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """Put a file's contents, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with writing(path):
        path.write_bytes(text.encode())


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def companions(folder: Path) -> list[Path]:
    """The folder's tokenizer files and generation config."""
    return [path for pattern in COMPANIONS for path in folder.glob(pattern) if path.is_file()]


def copy_companions(source: Path, target: Path) -> None:
    """Copy the companions. Text becomes UTF-8 with no byte-order mark, as transformers needs."""
    for path in companions(source):
        content = path.read_bytes()
        if path.suffix in _TEXT_SUFFIXES:
            try:
                content = content.decode(json.detect_encoding(content)).encode()
            except UnicodeError as error:
                raise ValueError(f"{path} is not text ({error}): save it as UTF-8") from None
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        with writing(copy):
            copy.write_bytes(content)


def shard_names(index: Path) -> list[str]:
    """The files that an index lists. They must be safetensors files beside it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\*?\[]+\.safetensors", name):
            raise ValueError(f"{index} lists {name!r}, which is not a safetensors file beside it")
    return sorted(set(weight_map.values()))


def parts(
    entry: Entry, family: Family = FAMILIES["llama"], *, stacked: bool = False
) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that, one after the other, make up a parameter.

    Experts come one by one, as published models store them. With `stacked`, they are one tensor,
    and all names are those of the parameters of transformers' model.
    """
    module, _, kind = entry.name.rpartition(".")
    names = [f"{name}.{kind}" for name in family.module_names(module)]
    if not names or kind not in ("weight", "bias"):
        raise ValueError(
            f"the model's {entry.name} has no counterpart in transformers' {family.architecture}"
        )
    shape, packing = entry.layout.shape, entry.layout.packing
    if len(shape) < 3:
        rows = shape[:1] if packing is None or len(names) == 1 else packing.parts
        found = {name: (size, *shape[1:]) for name, size in zip(names, rows, strict=True)}
    elif stacked:
        found = {family.stacked_name(module): shape}
    else:
        names = [name for index in range(shape[0]) for name in family.expert_names(module, index)]
        found = {f"{name}.{kind}": (shape[0] * shape[1] // len(names), shape[2]) for name in names}
    return {family.stored_name(name, stacked): shape for name, shape in found.items()}


def split_into_parts(
    entry: Entry, whole: Tensor, family: Family, *, stacked: bool = False
) -> dict[str, Tensor]:
    """Cut a parameter's unsharded tensor into views, under the names that `parts` gives."""
    shapes = parts(entry, family, stacked=stacked)
    pieces = whole.flatten().split([math.prod(shape) for shape in shapes.values()])
    return {name: piece.view(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}


def base_entries(model: nn.Module) -> list[Entry]:
    """The model's parameters without its adapters'. FSDP2's gathered copies are dropped first."""
    found = list(entries(model))
    for entry in found:
        if entry.tensor.is_meta:
            raise ValueError(f"the model's {entry.name} is on the meta device: call to_empty first")
    adapters = [inner for inner in model.modules() if isinstance(inner, LowRank)]
    theirs = {parameter for adapter in adapters for parameter in adapter.parameters()}
    return [entry for entry in found if entry.tensor not in theirs]
