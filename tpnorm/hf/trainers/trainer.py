"""What `parallel_trainer` adds to any trainer."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from tpnorm.hf import whole
from tpnorm.hf.parallelize.api import parallelize
from tpnorm.hf.trainers import optimizer_state
from tpnorm.hf.trainers.accelerator import ReplicaAccelerator
from tpnorm.hf.trainers.replicas import Replicas, make_tp_group
from tpnorm.hf.trainers.trl_head import split_fused_head
from tpnorm.parallel.group import Group
from tpnorm.parallel.state import entries

_USE_FSDP2 = "call fully_shard on the parallelized model, with mesh['dp']"
# Arguments of the trainers that would take a shard for the whole, and what to do in their place.
_REFUSED = {
    "fsdp": _USE_FSDP2,
    "deepspeed": _USE_FSDP2,
    "parallelism_config": "pass tp_size to parallel_trainer; the other ranks are replicas",
    "use_liger_kernel": "parallelize brings fused kernels of its own",
    "enable_jit_checkpoint": "the ranks would save at different steps, so use save_steps",
    "use_vllm": "pass a rollout_func that gives the engine tpnorm.iter_full_weights(model)",
    "use_transformers_continuous_batching": "the model's own generate is used without it",
    "cast_lm_head_to_fp32": "load the model in float32",
}


class Construction:
    """The first base of a trainer, whose `__init__` runs around all the others."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as self.during_construction:
            super().__init__(*args, **kwargs)
        self.during_construction = None


class _WholeStream(IterableDataset[Any]):
    """Hides a stream's shards. accelerate would deal them out, and replicas would end apart."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch)


class ParallelTrainer(Trainer):
    """The last base before `Trainer`. All ranks must call each of its methods."""

    model: Any
    requested_tp_size: int | None
    during_construction: ExitStack | None  # undoes what only the constructors need
    replicas: Replicas
    _ref_model: Any = None

    # ---- The ranks and the model ----

    def create_accelerator_and_postprocess(self) -> None:
        """Parallelize the model before it moves to the GPU, and make the accelerator."""
        self._check_arguments()
        self.replicas = Replicas.around(self._tp_group(), self.args.device)
        model, self.model = self.model, None  # or `Trainer` would ask it for its `tp_size`
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.accelerator.parallelism_config:
            raise ValueError(
                "parallel_trainer takes no FSDP, DeepSpeed or parallelism config from accelerate: "
                f"start the script with torchrun. To shard the replicas, {_USE_FSDP2}"
            )
        self.accelerator.__class__ = ReplicaAccelerator
        self.accelerator.replicas = self.replicas
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        self.model = None if model is None else self._adopt(model)
        self.ref_model = self._ref_model  # if a subclass has set it before the ranks were known

    def _check_arguments(self) -> None:
        for name, advice in _REFUSED.items():
            if getattr(self.args, name, None):
                raise ValueError(f"parallel_trainer does not take {name}: {advice}")
        if self.args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(
                "train_sampling_strategy='batch_rebalance' would give the ranks of one replica "
                "different batches: use 'group_by_length'"
            )
        if not self.args.dataloader_in_order:
            raise ValueError(
                "dataloader_in_order=False would give the ranks of one replica different batches"
            )
        if self.args.optim in ("lomo", "adalomo"):
            raise ValueError(
                "LOMO updates during backward, before the ranks have summed their gradients: "
                "use an optimizer such as AdamW"
            )
        if self.args.optim == "adafactor":
            raise ValueError(
                "transformers' Adafactor averages over whole rows and columns, but a rank holds "
                "shards: use an elementwise optimizer such as AdamW"
            )
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", 1))
        if self.args.world_size != ranks:
            raise ValueError(
                f"the trainer's arguments see {self.args.world_size} of the {ranks} processes: "
                "start the script with torchrun, and without a GPU set use_cpu=True"
            )

    def _tp_group(self) -> Group:
        size = self.requested_tp_size
        own = None if self.model is None else whole.group_of(self.model)
        if own is None:
            if size is None:
                raise ValueError("pass tp_size to parallel_trainer, or parallelize the model first")
            return make_tp_group(size, self.args.device)
        if size not in (None, own.size):
            raise ValueError(f"tp_size={size}, but the model is parallelized over {own.size} ranks")
        return own

    def _adopt(self, model: Any) -> Any:
        """Return the policy or its reference, parallelized and ready for TRL."""
        if whole.group_of(model) is None:
            tp = self.replicas.tp
            parallelize(model, tp.process_group if tp.mesh is None else tp.mesh)
        split_fused_head(model)
        if self.during_construction and getattr(self.args, "precompute_ref_log_probs", False):
            # DPO names its cache after a hash of the first rank's state dict.
            keep = self.replicas.world.first
            model.state_dict = lambda: whole.gather_to_host(entries(model), keep=keep)
            self.during_construction.callback(delattr, model, "state_dict")
        return model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._adopt(super().call_model_init(trial))

    @property
    def ref_model(self) -> Any:
        """TRL's reference policy, which is parallelized as soon as TRL has loaded it."""
        return self._ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        can_adopt = model is not None and hasattr(self, "replicas")
        self._ref_model = self._adopt(model) if can_adopt else model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Return the optimizer. One that the user has built must hold the model's parameters."""
        optimizer, own = super().create_optimizer(*args, **kwargs), set(self.model.parameters())
        if not all(p in own for options in optimizer.param_groups for p in options["params"]):
            raise ValueError(
                "the optimizer has parameters that the parallelized model has not: build it after "
                "calling tpnorm.parallelize, or pass optimizer_cls_and_kwargs"
            )
        return optimizer

    # ---- Batches and counts ----

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[Any]:
        """Return a loader in which the replicas share a stream's rows in one process's order."""
        if isinstance(dataset, IterableDataset) and self.replicas.dp.size > 1:
            if not is_training:  # only a known length tells which rows fill up the last batches
                dataset, sampler_fn = list(dataset), None
            elif hasattr(dataset, "n_shards"):
                dataset = _WholeStream(dataset)
        return super()._get_dataloader(
            dataset, description, batch_size, sampler_fn, is_training, dataloader_key
        )

    def get_tp_size(self) -> int:
        """Return 1. Callers divide the accelerator's processes by it, and those are replicas."""
        return 1

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.replicas.tp.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Return this rank's share. `Trainer` counts a DTensor whole, and adds up all ranks."""
        tp = self.replicas.tp
        return super().floating_point_ops(inputs) // (1 if tp.mesh is None else tp.size)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # so that the accelerator clips

    # ---- Checkpoints, which are those of one process ----

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the plain model or adapter, with the tokenizer. It is there when this returns."""
        state_dict = whole.state_to_save(self.model, keep=self.args.should_save)
        with self.replicas.world.agreeing():
            if self.args.should_save:
                self._save(output_dir, state_dict=state_dict)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = optimizer_state.gather_state(self.model, self.optimizer, keep=self.args.should_save)
        with self.replicas.world.agreeing():
            if self.args.should_save:
                torch.save(state, Path(output_dir, OPTIMIZER_NAME))
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        whole.load_saved(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        whole.load_saved(self.model, Path(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        path = Path(checkpoint, OPTIMIZER_NAME)
        with self.replicas.world.agreeing():
            if not any(self.replicas.world.gather(path.is_file())):
                return  # as after save_only_model=True
            # A rank reads only its own part of the mapped file.
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            optimizer_state.load_state(self.model, self.optimizer, state)
            schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(schedule)


# If `Trainer` lost one of these methods, it would go wrong without calling ours.
_OVERRIDDEN = (
    "_get_dataloader",
    "_save_optimizer_and_scheduler",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
    "_has_mixed_mesh_grads",
)
if _missing := [name for name in _OVERRIDDEN if not hasattr(Trainer, name)]:
    raise ImportError(f"parallel_trainer needs transformers 5.17, whose Trainer has {_missing}")
