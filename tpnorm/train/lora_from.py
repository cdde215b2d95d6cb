"""`--lora-from`: the flags that an exported adapter stands for, and its values."""

import hashlib
from argparse import Namespace
from pathlib import Path

from tpnorm.hf import adapter
from tpnorm.hf.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from tpnorm.hf.llama import Llama
from tpnorm.train.presets import PRESETS

_WITHOUT_DROPOUT = {"lora_dropout": 0}  # the run's opening lines say so


def fill_flags(args: Namespace, *, model_is_given: bool) -> None:
    """Set the rank, alpha and targets from the adapter, and the defaults of model and tokenizer.

    Raises a `ValueError` or an `OSError` if the adapter cannot be read, or a flag contradicts it.
    """
    saved = adapter.describe_saved(args.lora_from, _WITHOUT_DROPOUT)
    for name, value in (("rank", saved.rank), ("alpha", float(saved.alpha))):
        if (given := getattr(args, f"lora_{name}")) not in (None, value):
            raise ValueError(f"the adapter's {name} is {value}, but --lora-{name} is {given}")
        setattr(args, f"lora_{name}", value)
    args.lora_targets = args.lora_targets or saved.targets  # loading compares any that are given
    if not model_is_given:
        if not saved.base_name:
            raise ValueError("the adapter names no base: give it as --model")
        if revision := read_json(args.lora_from / ADAPTER_CONFIG).get("revision"):
            raise ValueError(f"its base is the revision {revision}: give that folder as --model")
        args.model = saved.base_name
    if args.model in PRESETS or args.random_weights or args.model.endswith(".json"):
        raise ValueError(f"the adapter needs its pretrained base, but --model {args.model} is new")
    if args.tokenizer is None and any(args.lora_from.glob("tokenizer*")):
        args.tokenizer = str(args.lora_from)  # with the chat template that it was trained with


def fingerprint(folder: Path | None) -> str | None:
    """Return a name for the adapter's values, wherever the folder is."""
    if folder is None:
        return None
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        return f"the adapter {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"


def load(model: Llama, folder: Path) -> None:
    """Fill the model's adapter from `folder`. All ranks call this."""
    model.load_adapter(folder, overrides=_WITHOUT_DROPOUT)


def describe(folder: Path) -> str:
    """Return the line that the run prints at its start."""
    fields = read_json(folder / ADAPTER_CONFIG)
    base, dropout = fields.get("base_model_name_or_path"), fields.get("lora_dropout")
    said = f"adapter: from {folder}" + (f", made for {base}" if base else "")
    return said + (f", without its lora_dropout={dropout}" if dropout else "")
