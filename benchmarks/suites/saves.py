"""How long a checkpoint stops the training, and how much its writing slows the steps after it."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.case import Curves, Record, Unavailable
from benchmarks.stacks.with_trainer import new_trainer
from tpnorm.train.tensors import local_tensors


def _milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def _train_and_save(flags: str, tiny: bool) -> Record:
    width = 128 if tiny else 2048
    config = {
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": 1 if tiny else 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    sizes, steps = ("--seq-len 16 --batch-size 2", 2) if tiny else ("--seq-len 2048", 12)
    with tempfile.TemporaryDirectory() as out:
        file = Path(out, "config.json")
        file.write_text(json.dumps(config))
        flags += f" --model {file} --tokenizer bytes {sizes} --out {out} --save-every {steps}"
        trainer, lines = new_trainer(flags.split()), []
        if (reason := trainer.without_async_saves) not in (None, "--no-async-save"):
            raise Unavailable(reason)
        assert trainer.checkpoints is not None

        def step() -> None:
            lines.append(trainer.step())  # it ends when the GPU has finished

        before = [_milliseconds(step) for _ in range(steps)]
        save = partial(trainer.save, trainer.checkpoints, lines[-1], training_goes_on=True)
        stop = _milliseconds(save)
        after = [_milliseconds(step) for _ in range(steps)]
        rest = _milliseconds(trainer.checkpoints.close)
        trainer.close()
    stored = local_tensors(trainer.stored_shards()).values()
    return {
        "losses": [line["loss"] for line in lines],
        "checkpoint_gib": sum(tensor.nbytes for tensor in stored) / 2**30,
        "stop_ms": stop,
        "step_before_ms": statistics.median(before),
        "step_after_ms": statistics.fmean(after),
        "left_to_write_ms": rest,
    }


def cases(tiny: bool) -> dict[str, Curves]:
    flags = {"waiting": "--no-async-save", "asynchronous": ""}
    stacks = {name: partial(_train_and_save, own, tiny) for name, own in flags.items()}
    return {"save": Curves("four layers of Llama-3.2-1B, with AdamW's state", stacks)}
