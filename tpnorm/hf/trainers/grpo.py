"""What `parallel_trainer` adds to `GRPOTrainer`, which counts the world's ranks in a few places."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import set_seed

from tpnorm.hf.trainers.replicas import Replicas
from tpnorm.hf.trainers.trainer import Construction
from tpnorm.parallel import comm


class _LoggedColumn(deque[Any]):
    """A column of the table of completions. TRL extends it with the rows of every rank."""

    def __init__(self, replicas: Replicas, rows: int) -> None:
        super().__init__(maxlen=rows)
        self.replicas = replicas

    def extend(self, values: Iterable[Any]) -> None:
        super().extend(chain(*self.replicas.of_first_ranks(list(values))))


class ParallelGRPO(Construction):
    """Makes all ranks of a replica sample the same completions, and see the same rewards."""

    args: Any
    replicas: Replicas
    rollout_func: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        set_seed(self.args.seed + self.replicas.dp.rank)  # TRL has added the rank in the world
        column = partial(_LoggedColumn, self.replicas, self.args.generation_batch_size)
        gathered = {name: column() for name in ("prompt", "completion", "images")}
        self._logs: dict[str, Any] = {**self._logs, **gathered, "extra": defaultdict(column)}
        if self.rollout_func is not None:
            self.rollout_func = partial(_first_ranks_rollout, self.rollout_func)

    def create_accelerator_and_postprocess(self: Any) -> None:
        """Make the accelerator, and size the generation batch for the replicas."""
        if self.tools or self.environment_factories:
            raise ValueError(
                "parallel_trainer does not take tools or an environment_factory, which every rank "
                "of a replica would run: pass a rollout_func, whose first rank's result counts"
            )
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        args, replicas = self.args, self.replicas.dp.size
        batch = args.per_device_train_batch_size * replicas * args.steps_per_generation
        sizes = {"the generation batch": (batch, args.num_generations)}
        if args.eval_strategy != "no":
            generations = args.num_generations_eval or args.num_generations
            sizes["the evaluation batch"] = args.per_device_eval_batch_size * replicas, generations
        for name, (size, generations) in sizes.items():
            if size % generations:
                raise ValueError(
                    f"with {replicas} replicas, {name} has {size} completions, which is no "
                    f"multiple of {generations} generations: a per_device batch is one replica's"
                )
        # The config does not tell which of the two the user gave, and which it has derived.
        is_chosen = args.steps_per_generation != args.gradient_accumulation_steps
        if is_chosen and batch != args.generation_batch_size and self.replicas.world.first:
            logging.getLogger(__name__).warning(
                "GRPOConfig has counted every rank as a replica. steps_per_generation stays %d, "
                "and generation_batch_size becomes %d.",
                args.steps_per_generation,
                batch,
            )
        args.generation_batch_size = batch

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return each replica's rewards. Those of its first rank count, as a judge may be noisy."""
        of_all_ranks = super()._calculate_rewards(*args, **kwargs)  # type: ignore[misc]
        return torch.cat(self.replicas.of_first_ranks(of_all_ranks))


def _first_ranks_rollout(rollout_func: Any, prompts: Any, trainer: ParallelGRPO) -> Any:
    """Call the user's function on all ranks, as it may gather weights, and return the first's."""
    tp, rollout = trainer.replicas.tp, rollout_func(prompts, trainer)
    return comm.gather_objects(None if tp.rank else rollout, tp)[0]
