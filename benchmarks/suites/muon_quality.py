"""The held-out loss of AdamW, and of Muon in 0.7 of the steps, each over a range of rates.

Every run has a whole schedule of its own length. `--workers 8` runs them side by side.
"""

from functools import partial

from benchmarks.case import Curves, Record
from benchmarks.stacks.with_trainer import new_trainer, small_model, standard_library

# For each optimizer, its steps and its rates. The best rate should not be the first or the last.
_RUNS = {"adamw": (800, (5e-4, 1e-3, 2e-3, 4e-3)), "muon": (560, (1e-3, 2e-3, 4e-3, 8e-3))}
_TINY_RUNS = {"adamw": (3, (1e-3,)), "muon": (2, (1e-3,))}


def _train(optimizer: str, steps: int, lr: float, tiny: bool) -> Record:
    sizes = "--batch-size 2 --seq-len 16" if tiny else "--batch-size 32 --seq-len 256"
    flags = (
        f"--optimizer {optimizer} --lr {lr} --steps {steps} --decay-steps {steps} {sizes} "
        f"--warmup-steps {steps // 10} --weight-decay 0.1 --dtype bfloat16 --eval-fraction 0.03 "
        "--tokenizer bytes"
    ).split()
    trainer = new_trainer([*flags, "--model", small_model(tiny).name, *standard_library()])
    losses = [trainer.step()["loss"] for _ in range(steps)]
    trainer.close()
    return {"losses": losses, "held_out": trainer.held_out_loss()}


def cases(tiny: bool) -> dict[str, Curves]:
    return {
        optimizer: Curves(
            f"a Llama of four layers, on bytes, {steps} steps",
            {f"lr-{lr:g}": partial(_train, optimizer, steps, lr, tiny) for lr in rates},
        )
        for optimizer, (steps, rates) in (_TINY_RUNS if tiny else _RUNS).items()
    }
