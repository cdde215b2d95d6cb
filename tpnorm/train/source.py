"""What `--model` and `--tokenizer` name."""

import hashlib
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tpnorm.llama import pretrained
from tpnorm.llama.config import LlamaConfig
from tpnorm.train.data import load_tokenizer


def _llama3(hidden: int, ffn: int, layers: int, heads: int, **more: Any) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=128256, hidden_size=hidden, intermediate_size=ffn, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=8, max_position_embeddings=8192,
        rms_norm_eps=1e-5, rope_theta=500000.0, bos_token_id=128000, eos_token_id=128001, **more,
    )  # fmt: skip


PRESETS = {
    "small": LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        bos_token_id=None,
        eos_token_id=None,
    ),
    "llama3-1b": _llama3(2048, 8192, 16, 32, tie_word_embeddings=True),
    "llama3-8b": _llama3(4096, 14336, 32, 32),
    "llama3-70b": _llama3(8192, 28672, 80, 64),
}


def _weights_fingerprint(folder: Path) -> str:
    """Tells two models of one shape apart from samples of their files, wherever they lie."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(16):
                file.seek(size * part // 16)
                digest.update(file.read(2**16))
    return digest.hexdigest()[:16]


def _find(flag: str, name: str, keywords: Iterable[str], weights: bool) -> Path:
    try:
        return pretrained.resolve(name, weights=weights)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{flag} takes {', '.join(keywords)}, a Hugging Face name or a folder: {error}"
        ) from error


class Source:
    """A config and a tokenizer, and the folder of first weights unless the model is a preset."""

    def __init__(self, args: Namespace) -> None:
        self.folder: Path | None = None
        if args.model in PRESETS:
            self.config, self.fingerprint = PRESETS[args.model], "random"
        else:  # the config first, since it may be refused
            self.config = pretrained.read_config(_find("--model", args.model, PRESETS, False))
            self.folder = _find("--model", args.model, PRESETS, True)
            self.fingerprint = _weights_fingerprint(self.folder)
        self.tokenizer_folder = self._find_tokenizer(args.tokenizer)
        self.tokenizer = load_tokenizer(self.tokenizer_folder)
        if self.tokenizer.vocab_size > self.config.vocab_size:
            raise ValueError(
                f"the tokenizer has {self.tokenizer.vocab_size} tokens, but --model {args.model} "
                f"has vocab_size={self.config.vocab_size}"
            )

    def _find_tokenizer(self, name: str | None) -> Path | None:
        if name is not None:
            return None if name == "bytes" else _find("--tokenizer", name, ["bytes"], False)
        if self.folder is not None and not any(self.folder.glob("tokenizer*")):
            raise ValueError(
                f"{self.folder} has no tokenizer: name one with --tokenizer, or --tokenizer bytes"
            )
        return self.folder

    @contextmanager
    def tokenizer_files(self) -> Iterator[Path]:
        """A folder that holds the tokenizer."""
        if self.tokenizer_folder is not None:
            yield self.tokenizer_folder
            return
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save(Path(folder))
            yield Path(folder)
