"""The weights that a step's micro-batches compute with.

The optimizer's weights are float32, and FSDP2 splits them over the replicas. A forward on those
must gather and cast them, and its backward must reduce the gradients, in every micro-batch. A
*working copy* does each once a step, as Megatron's distributed optimizer does: it is a second
model, whole on each replica and in the compute dtype, whose wgrads add into float32 `main_grad`s.
"""

from argparse import Namespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from tpnorm.hf.llama import Llama
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.parameters import as_gradient, describe
from tpnorm.torch_internals import unwrap, zero_all_
from tpnorm.train.build import build_working_model


class _Pair(NamedTuple):
    """A weight of the optimizer's, and its copy, with rows of padding for an even split."""

    master: Tensor
    values: Tensor
    main_grad: Tensor


class WorkingCopy:
    """A second model, which is filled from `master` once a step and hands it the gradients."""

    def __init__(
        self,
        master: Llama,
        args: Namespace,
        mesh: DeviceMesh,
        cp_group: ProcessGroup | None,
        device: torch.device,
    ) -> None:
        self.model = build_working_model(master.config, args, mesh, cp_group)
        self.replicas = Group(mesh.get_group("dp"))
        self.pairs: list[_Pair] = []
        for name, on_meta in list(self.model.named_parameters()):
            rows, *rest = on_meta.shape
            shape = (rows + -rows % self.replicas.size, *rest)
            dtype = getattr(torch, args.dtype) if rest else torch.float32
            values = torch.empty(shape, dtype=dtype, device=device)
            main_grad = torch.empty(shape, dtype=torch.float32, device=device)
            self.pairs.append(_Pair(master.get_parameter(name), values, main_grad))

            parameter: Any = nn.Parameter(values[:rows])
            parameter.main_grad = main_grad[:rows]
            parameter.register_post_accumulate_grad_hook(_move_to_main_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, parameter)
        self.model.to(device)  # for RoPE's frequencies

    @torch.no_grad()
    def begin_step(self) -> None:
        """Cast and gather the optimizer's weights into the copy, and zero its gradients."""
        zero_all_([pair.main_grad for pair in self.pairs])
        replicas = self.replicas
        for master, values, _ in self.pairs:
            shard = unwrap(master)
            if replicas.size == 1:
                values.copy_(shard)
            else:
                padding = len(values) // replicas.size - len(shard)
                own = F.pad(shard.to(values.dtype), (0, 0) * (shard.dim() - 1) + (0, padding))
                comm.all_gather_into(values, own, replicas)

    @torch.no_grad()
    def end_step(self) -> None:
        """Leave the replicas' mean gradient in the `grad` of the optimizer's weights."""
        for master, _, main_grad in self.pairs:
            if self.replicas.size == 1:
                master.grad = main_grad
            else:
                total = comm.reduce_scatter(main_grad, self.replicas).wait()
                mean = total[: len(unwrap(master))].div_(self.replicas.size)
                master.grad = as_gradient(mean, describe(master))


def _move_to_main_grad(parameter: Any) -> None:
    """Add `grad` to `main_grad`, for vectors and compiled layers, where no matmul does that."""
    if parameter.grad is not None:
        parameter.main_grad.add_(parameter.grad)
        parameter.grad = None
