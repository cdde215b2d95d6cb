"""The `Accelerator` to which each tensor-parallel group is one process."""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tpnorm.hf.trainers.replicas import Replicas
from tpnorm.parallel import comm
from tpnorm.parallel.clipping import clip_grad_norm_


class ReplicaAccelerator(Accelerator):
    """Counts, feeds and gathers replicas. `is_main_process` still names one rank of the world."""

    replicas: Replicas
    trained: tuple[nn.Module, ...] = ()  # the models that DDP would have wrapped

    @property
    def num_processes(self) -> int:
        return self.replicas.dp.size

    @property
    def process_index(self) -> int:
        return self.replicas.dp.rank

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **options: Any) -> Any:
        """Return a loader that gives all ranks of a replica the same batches."""
        self.dataloader_config.dispatch_batches = False  # which cuts a batch by the world's ranks
        seed_worker = data_loader.worker_init_fn
        if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
            data_loader.worker_init_fn = partial(seed_worker, rank=self.process_index)
        return super().prepare_data_loader(data_loader, *args, **options)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Return the model under autocast, as usual, but never inside DDP."""
        prepared: nn.Module = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not evaluation_mode and model not in self.trained:
            self.trained += (model,)
            self.replicas.copy_first_replica(model)
        return prepared

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run backward. After a step's last micro-batch, average the replicas' gradients."""
        super().backward(loss, **options)
        for model in self.trained if self.sync_gradients else ():
            self.replicas.average_gradients(model)
            if self.scaler is not None:
                # This spreads one shard's overflow to all, so that all ranks skip the step.
                clip_grad_norm_(model, float("inf"))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip all gradients of the model by the norm of the unsharded one, and return that."""
        parameters = set(parameters)
        model = next((m for m in self.trained if set(m.parameters()) == parameters), None)
        if norm_type != 2 or model is None:
            raise ValueError("a parallelized model is clipped as a whole, and by its 2-norm")
        self.unscale_gradients()
        return clip_grad_norm_(model, max_norm)

    def gather(self, tensor: Any) -> Any:
        """Join every replica's tensors along their first dimension."""

        def gather_one(own: Tensor) -> Tensor:
            return comm.all_gather(torch.atleast_1d(own.detach()), self.replicas.dp).wait()

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather, and drop the examples that were repeated to fill the replicas' last batches."""
        if not use_gather_object and _has_only_tensors(input_data):
            return super().gather_for_metrics(input_data)
        parts = comm.gather_objects(input_data, self.replicas.dp)
        items = input_data if len(parts) == 1 else [item for part in parts for item in part]
        loader = self.gradient_state
        return (
            items[: loader.remainder]
            if loader.end_of_dataloader and loader.remainder > 0
            else items
        )

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Return the "sum", "mean" or "max" of every replica's tensors."""

        def reduce_one(own: Tensor) -> Tensor:
            all_of_them = comm.all_gather(own.detach()[None], self.replicas.dp).wait()
            if reduction == "max":
                return all_of_them.amax(0)
            return (
                all_of_them.sum(0) / len(all_of_them) if reduction == "mean" else all_of_them.sum(0)
            )

        return recursively_apply(reduce_one, tensor, error_on_other_type=True)


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
