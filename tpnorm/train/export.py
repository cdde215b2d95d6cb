"""What `--export` writes: the model, its adapter, or the two merged."""

from argparse import Namespace
from contextlib import ExitStack

import torch

from tpnorm.hf.llama import Llama
from tpnorm.models.adapters import merge_lora
from tpnorm.parallel.agreement import Peers
from tpnorm.train.output import EXPORT_MARK
from tpnorm.train.source import Source


def export(model: Llama, source: Source, args: Namespace, ranks: Peers) -> None:
    """All ranks call this, once the training is over."""
    save = (
        model.save_pretrained
        if args.lora_rank is None or args.export_merged
        else model.save_adapter
    )
    dtype = args.export_dtype and getattr(torch, args.export_dtype)
    if args.export_merged:
        if args.export_dtype not in (None, args.dtype):
            model.float()  # or the merge would first round to the frozen weights' dtype
        merge_lora(model)
    with ExitStack() as stack:
        with ranks.agreeing():
            model.config = source.exported_config()  # without this run's dropout
            if ranks.first:
                (args.export / EXPORT_MARK).touch()
            tokenizer_folder = stack.enter_context(source.tokenizer_files())
        with ranks.agreeing():
            save(args.export, dtype=dtype, tokenizer_from=tokenizer_folder)
