"""Writes a folder that transformers loads.

The first rank writes every file to a hidden folder inside the destination, and only then swaps them
for the old ones. The config leaves first and arrives last, so no mixture of the two ever loads.
"""

import itertools
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpnorm.hf import files, pretrained, tokenizer
from tpnorm.hf.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, WEIGHTS
from tpnorm.hf.hub import NameOrDir, resolve
from tpnorm.hf.lock import locked
from tpnorm.hf.stages import Stages
from tpnorm.layers.lora import LowRank
from tpnorm.models.config import LlamaConfig
from tpnorm.models.decoder import Decoder
from tpnorm.models.families import Family, family_of, to_hugging_face
from tpnorm.ops.checks import check_flags, check_integer
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.pipelining import PPGroup
from tpnorm.parallel.state import Entry, gather_whole

MAX_SHARD_BYTES = 2**31
_NEW = ".tpnorm-new"
_RUN_ID = "tpnorm_run_id"  # among the metadata of each weights file that the trainer exports
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
# Without a version, or with an older one beside a Mistral, transformers takes any tokenizer of over
# 100,000 tokens for a faulty one of Mistral's. This is the oldest that the `hf` extra allows.
_TRANSFORMERS_VERSION = "5.0.0"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _config_fields(config: LlamaConfig, dtype: torch.dtype) -> dict[str, Any]:
    name = str(dtype).removeprefix("torch.")
    added = {"dtype": name, "torch_dtype": name, "transformers_version": _TRANSFORMERS_VERSION}
    return to_hugging_face(config) | added


def check_tokenizer(config: LlamaConfig, tokenizer_from: NameOrDir) -> None:
    """Raise now what saving a model of `config` with this tokenizer would raise after training."""
    with tempfile.TemporaryDirectory() as scratch:
        files.write_json(Path(scratch, CONFIG), _config_fields(config, torch.float32))
        tokenizer.export(resolve(tokenizer_from, weights=False), Path(scratch))


def check_arguments(directory: NameOrDir, dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in _DTYPES:
        raise TypeError(f"dtype must be one of {list(_DTYPES)}, got {dtype!r}")
    if not os.fspath(directory):
        raise ValueError("directory is empty: use '.' for the current one")
    files.require("safetensors")


def replaced_files(directory: Path, companions: bool, adapter: bool = False) -> list[str]:
    """The names of a model's files in `directory`, or an adapter's, and perhaps a tokenizer's."""
    ours = {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    if not adapter:
        ours = {CONFIG, WEIGHTS, INDEX, *filter(_SHARD.fullmatch, os.listdir(directory))}
    if companions:
        ours |= {path.relative_to(directory).parts[0] for path in files.companions(directory)}
        ours.add(files.CHAT_TEMPLATES)
    return [name for name in os.listdir(directory) if name in ours]


def _vocabulary(folder: Path) -> tuple[str, int] | None:
    """What two models must have in common for the tokenizer of one to stay beside the other."""
    with suppress(ValueError):
        config = pretrained.read_config(folder, pretrained.WITHOUT_DROPOUT)
        return config.model_type, config.vocab_size
    return None


def _swap(directory: Path, config: str, has_tokenizer: bool) -> None:
    """Put the new files in the old ones' place, or raise and leave those as they were.

    The old files move to `replaced-N`. That is deleted only if they are an earlier save of this
    model or adapter, which shows in an identical `config` file.
    """
    new, previous = directory / _NEW, directory / config
    for path in filter(Path.is_file, new.rglob("*")):
        files.sync(path)
    has_other_model = (directory / CONFIG).is_file() and _vocabulary(directory) != _vocabulary(new)
    leaving = replaced_files(directory, has_tokenizer or has_other_model, config == ADAPTER_CONFIG)
    # transformers would apply an adapter that stayed beside the new model.
    adapter = replaced_files(directory, companions=False, adapter=True) if config == CONFIG else []
    is_earlier_save = previous.is_file() and previous.read_bytes() == (new / config).read_bytes()
    numbered = (directory / f"replaced-{number}" for number in itertools.count(1))
    old = next(path for path in numbered if not path.exists())
    old.mkdir()
    leaving = sorted(leaving + adapter, key=lambda name: name != config)
    arriving = sorted(os.listdir(new), key=lambda name: name == config)
    moves = [(directory / name, old / name) for name in leaving]
    moves += [(new / name, directory / name) for name in arriving]
    with ExitStack() as undo:
        undo.callback(old.rmdir)
        for source, target in moves:
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()
    if adapter or (leaving and not is_earlier_save):
        logging.getLogger(__name__).warning("The folder's earlier files have moved to %s.", old)
    else:
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def staging(
    peers: Peers,
    directory: NameOrDir,
    config: str,
    fields: dict[str, Any],
    tokenizer_from: NameOrDir | None,
) -> Iterator[Path]:
    """Yield the folder for the first rank's tensors, and swap its files in when the block ends.

    It already holds the tokenizer, and `fields` in a file named `config`. Writers take turns.
    """
    directory = Path(directory).expanduser()
    new = directory / _NEW
    with ExitStack() as stack:
        with peers.agreeing():
            if peers.first:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(directory, work=f"exports to {directory}"))
                if config == ADAPTER_CONFIG and (directory / CONFIG).exists():
                    raise ValueError(
                        f"{directory} holds a model, to which transformers would then apply the "
                        "adapter whenever it loads the folder: name another one"
                    )
                shutil.rmtree(new, ignore_errors=True)  # from a writer that was killed
                new.mkdir()
                stack.callback(shutil.rmtree, new, ignore_errors=True)
                files.write_json(new / config, fields)
                if tokenizer_from is not None:
                    tokenizer.export(resolve(tokenizer_from, weights=False), new)
        yield new
        with peers.agreeing():
            if peers.first:
                _swap(directory, config, has_tokenizer=tokenizer_from is not None)
                stack.close()


def write_tensors(path: Path, tensors: dict[str, Tensor], run_id: str | None) -> None:
    """Write a safetensors file, with the permissions that its folder gives other new files."""
    metadata = {"format": "pt"} | ({} if run_id is None else {_RUN_ID: run_id})
    try:
        files.require("safetensors.torch").save_file(tensors, path, metadata)
    except files.require("safetensors").SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    with suppress(OSError):  # safetensors may create the file for its owner alone
        path.chmod(path.parent.stat().st_mode & 0o666)


def run_id_of(path: Path) -> str | None:
    """The id of the trainer's run that has written a safetensors file, if one has."""
    safetensors = files.require("safetensors")
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get(_RUN_ID)
    return None


def _gather_shard(
    entries: list[Entry], family: Family, dtype: torch.dtype | None, keep: bool, stacked: bool
) -> dict[str, Tensor]:
    """One file's tensors, under transformers' names. All ranks gather; one needs to `keep` them."""
    tensors = {}
    for entry in entries:
        whole = gather_whole(entry.tensor, entry.layout, entry.group)
        if keep:
            for name, piece in files.split_into_parts(
                entry, whole, family, stacked=stacked
            ).items():
                tensors[name] = piece.to("cpu", dtype, copy=True)
    return tensors


def save(
    model: Decoder,
    directory: NameOrDir,
    dtype: torch.dtype | None,
    tokenizer_from: NameOrDir | None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    run_id: str | None = None,
    stack_experts: bool = False,
    *,
    other_stages: Sequence[Decoder] = (),
    pp_group: PPGroup = None,
) -> None:
    """See `Llama.save_pretrained`. The trainer knows its own files again by `run_id`."""
    stages = Stages(model, other_stages, pp_group)
    peers = stages.peers
    with peers.agreeing():
        by_stage = [files.base_entries(stage) for stage in stages.models]
        entries = {entry.name: entry for of_stage in by_stage for entry in of_stage}
        check_arguments(directory, dtype)
        check_integer("max_shard_bytes", max_shard_bytes)
        check_flags(stack_experts=stack_experts)
        if any(
            isinstance(module, LowRank) for stage in stages.models for module in stage.modules()
        ):
            raise ValueError("the model has an adapter: call save_adapter, or merge_lora first")
    sizes = stages.merge(
        [
            {e.name: (math.prod(e.layout.shape), dtype or e.tensor.dtype) for e in of_stage}
            for of_stage in by_stage
        ]
    )
    with peers.agreeing():
        fields = _config_fields(model.config, next(iter(sizes.values()))[1])
        split = files.require("huggingface_hub").split_state_dict_into_shards_factory(
            sizes,
            get_storage_size=lambda size: size[0] * size[1].itemsize,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_bytes,
        )
    family = family_of(fields)
    weight_map: dict[str, str] = {}
    with staging(peers, directory, CONFIG, fields, tokenizer_from) as new:
        for file, names in split.filename_to_tensors.items():
            in_file = [entries[name] for name in names if name in entries]
            tensors = _gather_shard(in_file, family, dtype, stages.leads, stack_experts)
            tensors = stages.collect(tensors)
            weight_map |= dict.fromkeys(tensors, file)
            with peers.agreeing():
                if peers.first:
                    write_tensors(new / file, tensors, run_id)
            del tensors  # before the next file's are gathered
        with peers.agreeing():
            if peers.first and split.is_sharded:
                index = {"metadata": split.metadata, "weight_map": weight_map}
                files.write_json(new / INDEX, index)
