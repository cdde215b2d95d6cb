"""tpnorm's trainer, and the small model and the text on which loss curves are compared."""

import atexit
import functools
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

import tpnorm
from benchmarks.timing import ON_GPU
from tpnorm.train.data.tokenizer import ByteTokenizer
from tpnorm.train.flags import parse_arguments
from tpnorm.train.loop import Trainer
from tpnorm.train.world import joined

_TIMEOUT_SECONDS = 600


@functools.cache
def join_world() -> torch.device:
    """Make the default process group, which lasts until exit, and return this rank's device."""
    cleanup = ExitStack()
    device = cleanup.enter_context(joined(_TIMEOUT_SECONDS, use_gpu=ON_GPU))
    atexit.register(cleanup.close)
    return device


def new_trainer(flags: list[str]) -> Trainer:
    """The trainer that these command-line flags describe. Of a repeated flag the last counts."""
    return Trainer(parse_arguments(flags), join_world())


def standard_library() -> list[str]:
    """The flag that trains on the sources of Python's standard library."""
    files = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return ["--data", *[str(file) for file in sorted(files) if not file.is_symlink()]]


@functools.cache
def small_model(tiny: bool) -> tempfile.TemporaryDirectory[str]:
    """A folder with a seeded Llama of four layers and width 512, whose tokens are bytes."""
    width = 32 if tiny else 512
    config = tpnorm.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    tpnorm.Llama(config).save_pretrained(folder.name)
    ByteTokenizer.save(Path(folder.name))
    return folder
