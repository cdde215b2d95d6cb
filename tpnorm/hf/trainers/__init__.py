"""Tensor parallelism inside transformers' `Trainer` and TRL's trainers.

Those know only data parallelism. So they are shown a smaller world, in which all ranks of one
tensor-parallel group are a single process: one replica. Batches, token counts and metrics are then
right by the trainers' own code. What remains is to average and clip gradients, to save and load
whole tensors, and to split TRL's head.
"""

from typing import TypeVar, cast

from tpnorm.hf import files
from tpnorm.ops.checks import check_integer

T = TypeVar("T", bound=type)

# TRL's other trainers gather across the world in places of their own, and would count twice.
_OF_TRL = ("SFTTrainer", "DPOTrainer", "GRPOTrainer")


def parallel_trainer(trainer_class: T, *, tp_size: int | None = None) -> T:
    """Return a subclass of `trainer_class` that trains with tensor parallelism, under torchrun.

    Args:
        trainer_class: transformers' `Trainer`, TRL's `SFTTrainer`, `DPOTrainer` or `GRPOTrainer`,
            or a subclass of one. The result takes the same arguments.
        tp_size: each run of this many ranks splits one replica of the model, which the trainer
            passes to `parallelize`. A model that is parallelized already needs none.
    """
    transformers = files.require("transformers")
    from tpnorm.hf.trainers.grpo import ParallelGRPO
    from tpnorm.hf.trainers.trainer import Construction, ParallelTrainer

    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(f"trainer_class must be Trainer or a subclass of it, got {trainer_class!r}")
    if issubclass(trainer_class, ParallelTrainer):
        raise TypeError(f"this {trainer_class.__name__} comes from parallel_trainer already")
    if tp_size is not None:
        check_integer("tp_size", tp_size)
    of_trl = next((kind for kind in trainer_class.__mro__ if _is_from(kind, "trl")), None)
    if of_trl and (of_trl.__name__ not in _OF_TRL or _is_from(of_trl, "trl.experimental")):
        raise TypeError(
            f"of TRL's trainers, parallel_trainer takes {', '.join(_OF_TRL)}, but not "
            f"{of_trl.__module__}.{of_trl.__name__}"
        )
    is_grpo = of_trl is not None and of_trl.__name__ == "GRPOTrainer"
    # `ParallelTrainer` comes just before `Trainer`, so a subclass's `super()` calls reach it.
    between = () if trainer_class is transformers.Trainer else (trainer_class,)
    bases = (ParallelGRPO if is_grpo else Construction, *between, ParallelTrainer)
    return cast(T, type(trainer_class.__name__, bases, {"requested_tp_size": tp_size}))


def _is_from(kind: type, package: str) -> bool:
    return kind.__module__.startswith(f"{package}.")
