"""What `--model` and `--tokenizer` name."""

import hashlib
import logging
import math
import os
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tpnorm.hf import files, hub, pretrained
from tpnorm.hf import tokenizer as hf_tokenizer
from tpnorm.hf.export import check_tokenizer
from tpnorm.models.config import LlamaConfig
from tpnorm.train.data import reader
from tpnorm.train.data.chat import ChatTemplate
from tpnorm.train.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, load_tokenizer
from tpnorm.train.presets import PRESETS
from tpnorm.train.world import ranks_per_node

_ELEMENTS_AT_ONCE = 2**20


def _sampled_fingerprint(tensors: dict[str, Any]) -> str:
    """Hash every vector and each matrix's first row, which quickly tells two models apart."""
    digest = hashlib.sha256()
    for _, stored in sorted(tensors.items()):
        sample = stored[:1] if len(stored.get_shape()) > 1 else stored[...]
        digest.update(sample.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _hash_of_all_values(stored: Any) -> str:
    """Hash a tensor of a safetensors file, in float32 and a few rows at a time."""
    digest, (rows, *row_shape) = hashlib.sha256(), stored.get_shape() or [0]
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(row_shape)))  # a row may be a whole expert
    for start in range(0, rows, step):
        digest.update(stored[start : min(start + step, rows)].float().numpy().data)
    return digest.hexdigest()


def _find(flag: str, name: str, keywords: Iterable[str], timeout: float) -> Path:
    """Return the folder that a flag names, without the weights if it comes from the hub."""
    try:
        return hub.resolve(name, weights=False, timeout=timeout)
    except TimeoutError:
        raise
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{flag} takes {', '.join(keywords)}, a Hugging Face name or a folder: {error}"
        ) from error


def _with_stops(stops: Any, tokens: list[int], file: Path) -> int | list[int] | None:
    """Return `stops`, which is the `eos_token_id` of `file`, with `tokens` added."""
    listed = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if not (added := [token for token in dict.fromkeys(tokens) if token not in listed]):
        return stops
    if not all(isinstance(stop, int) for stop in listed):
        raise ValueError(f"{file}: eos_token_id must be an integer or a list of them: {stops!r}")
    return listed + added if len(listed + added) > 1 else added[0]


def _read_chat_template(name: str | None, timeout: float) -> str | None:
    """Return the template in a Jinja file, or that of another model's tokenizer."""
    if name is None:
        return None
    if (path := Path(name).expanduser()).is_file():
        if reader.suffix(path) == ".json":  # Jinja would print its braces and keys
            raise ValueError(f"--chat-template {name} is JSON: name a Jinja file, or a model")
        return reader.whole_text(path)
    other = hf_tokenizer.load(_find("--chat-template", name, ["a Jinja file"], timeout))
    if not other.chat_template:
        raise ValueError(f"--chat-template {name} has no chat template")
    return other.get_chat_template()


def _replace_chat_template(folder: Path, template: str) -> None:
    shutil.rmtree(folder / files.CHAT_TEMPLATES, ignore_errors=True)
    files.write_text(folder / "chat_template.jinja", template)
    if (config := folder / files.TOKENIZER_CONFIG).is_file():
        fields = files.read_json(config)
        files.write_json(config, {name: v for name, v in fields.items() if name != "chat_template"})


class Source:
    """A config and a tokenizer, and the folder of first weights unless the model is a preset.

    No method runs a collective. Weights are large, so only `fetch_weights` downloads them.
    """

    def __init__(self, args: Namespace) -> None:
        self.folder: Path | None = None  # of the first weights
        self.model_folder: Path | None = None  # of the config
        self.fingerprint = "random"  # of the first weights
        self.frozen_hashes: dict[str, str] = {}  # of this rank's share of an adapter's base
        self._rank = int(os.environ.get("RANK", 0))
        self._turn_ends: list[int] = []
        self.chat_template = _read_chat_template(args.chat_template, args.timeout)
        self._for_examples: tuple[HuggingFaceTokenizer, ChatTemplate] | None = None
        if args.model in PRESETS:
            self.config = PRESETS[args.model]
        elif args.random_weights and (file := Path(args.model).expanduser()).is_file():
            self.config, self.model_folder = pretrained.read_config(file), file.parent
        else:
            self.model_folder = _find("--model", args.model, PRESETS, args.timeout)
            self.config = pretrained.read_config(self.model_folder)
            self.folder = None if args.random_weights else self.model_folder
        self.tokenizer_folder = self._find_tokenizer(args)
        self.tokenizer = load_tokenizer(self.tokenizer_folder)
        self.tokenizer.embedding_rows = self.config.vocab_size
        if self.tokenizer.base_size > self.config.vocab_size:
            raise ValueError(
                f"the tokenizer has {self.tokenizer.base_size} tokens, but --model {args.model} "
                f"has vocab_size={self.config.vocab_size}"
            )
        if args.export is not None and self._rank == 0:
            with self.tokenizer_files() as folder:
                check_tokenizer(self.exported_config(), folder)  # now, and not after the training

    def fetch_weights(self, args: Namespace) -> None:
        """Download and hash the first weights. Call this after all that could refuse the flags."""
        if self.folder is None:
            return
        hub.fetch_weights(args.model, self.folder, args.timeout)
        with ExitStack() as stack, ThreadPoolExecutor() as threads:
            tensors = pretrained.open_tensors(self.folder, stack)
            self.fingerprint = _sampled_fingerprint(tensors)
            if args.lora_rank is not None:
                # No checkpoint holds these, so every value counts. A node's ranks share the work.
                place = self._rank % ranks_per_node()
                names = sorted(tensors)[place :: ranks_per_node()]
                hashes = threads.map(_hash_of_all_values, (tensors[name] for name in names))
                self.frozen_hashes = dict(zip(names, hashes, strict=True))

    def for_examples(self) -> tuple[HuggingFaceTokenizer, ChatTemplate]:
        """Return the chat template and transformers' tokenizer, which it needs even for bytes."""
        if self._for_examples is None:
            with tempfile.TemporaryDirectory() as scratch:
                if self.tokenizer_folder is None:
                    ByteTokenizer.save(Path(scratch))
                loaded = hf_tokenizer.load(self.tokenizer_folder or Path(scratch))
            tokenizer = HuggingFaceTokenizer(loaded)
            tokenizer.embedding_rows = self.config.vocab_size
            self._for_examples = tokenizer, ChatTemplate(loaded, self.chat_template)
        return self._for_examples

    def stop_at_end_of_turn(self) -> None:
        """Make the export stop where a turn ends. This can fail, so call it before training."""
        tokenizer, template = self.for_examples()
        try:
            self._turn_ends = tokenizer.encode_with_offsets(template.end_of_turn() or "")[0][-1:]
        except ValueError as error:
            raise ValueError(f"--export tries a question and an answer, and {error}") from error
        if not self._turn_ends and self._rank == 0:
            logging.getLogger(__name__).warning(
                "The chat template ends a turn with none of the tokenizer's added tokens, so the "
                "exported model will not stop there by itself."
            )

    def exported_config(self) -> LlamaConfig:
        """Return the config, with the tokens that begin and end a document in this run."""
        config, file = self.config, (self.model_folder or Path()) / files.CONFIG
        if self.model_folder is None or self.tokenizer_folder != self.model_folder:
            prefix, suffix = self.tokenizer.prefix, self.tokenizer.suffix
            bos = prefix[0] if prefix else None
            eos = suffix[-1] if suffix else None
            config = replace(config, bos_token_id=bos, eos_token_id=eos)
        stops = _with_stops(config.eos_token_id, self._stop_tokens(), file)
        return replace(config, eos_token_id=stops)

    @contextmanager
    def tokenizer_files(self) -> Iterator[Path]:
        """Yield a folder with the tokenizer, whose generation config has this run's stops."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            if self.tokenizer_folder is None:
                ByteTokenizer.save(folder)
            else:
                hf_tokenizer.copy_with_config(self.tokenizer_folder, folder)
                file = self.tokenizer_folder / files.GENERATION_CONFIG
                if file.is_file() and (stops := self._stop_tokens()):
                    fields = files.read_json(file)
                    fields["eos_token_id"] = _with_stops(fields.get("eos_token_id"), stops, file)
                    files.write_json(folder / file.name, fields)
            if self.chat_template is not None:
                _replace_chat_template(folder, self.chat_template)
            yield folder

    def _stop_tokens(self) -> list[int]:
        """Return the token that ends a document, unless it is a newline, and that of a turn."""
        suffix = self.tokenizer.suffix
        is_newline = suffix == np.asarray(self.tokenizer.encode_batch(["\n"])[0]).tolist()
        return ([] if is_newline else suffix[-1:]) + self._turn_ends

    def _find_tokenizer(self, args: Namespace) -> Path | None:
        if args.tokenizer == "bytes":
            return None
        if args.tokenizer is not None:
            return _find("--tokenizer", args.tokenizer, ["bytes"], args.timeout)
        folder = self.model_folder
        if folder is not None and not any(folder.glob("tokenizer*")):
            raise ValueError(
                f"{folder} has no tokenizer: name one with --tokenizer, or --tokenizer bytes"
            )
        return folder
