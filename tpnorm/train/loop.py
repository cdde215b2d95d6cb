"""The training loop."""

import time
from argparse import Namespace

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from tpnorm.llama.config import LlamaConfig
from tpnorm.llama.model import Llama
from tpnorm.ops.backend import uses_triton
from tpnorm.parallel.clipping import clip_grad_norm_
from tpnorm.parallel.coalescing import coalesce_grad_reduce
from tpnorm.train.data import VOCAB_SIZE, Corpus
from tpnorm.train.report import Reporter
from tpnorm.train.world import shares_gpu


def build_model(args: Namespace, mesh: DeviceMesh, device: torch.device) -> Llama:
    """The small model in float32, sharded over the mesh's "tp" and "dp" axes."""
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        residual_dropout=args.dropout,
    )
    data_parallel = mesh["dp"].size() > 1
    torch.manual_seed(args.seed)
    model = Llama(
        config, tp_group=mesh["tp"] if data_parallel else mesh.get_group("tp"), device=device
    )
    coalesce_grad_reduce(model)
    if data_parallel:
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh["dp"])
    return model


class Trainer:
    def __init__(self, args: Namespace, device: torch.device) -> None:
        """Everything that can refuse the arguments."""
        self.args, self.device = args, device
        shape = (dist.get_world_size() // args.tp, args.tp)
        self.mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        self.model = build_model(args, self.mesh, device)
        self.corpus = Corpus(args.data, args.seq_len, args.seed)
        self.reporter = Reporter(dist.get_rank() == 0, args.out, args.steps)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), args.lr, betas=(0.9, 0.95), weight_decay=0.0, fused=True
        )

    def describe(self) -> str:
        device, args = self.device, self.args
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        kernels = "Triton" if uses_triton(torch.empty(0, device=device)) else "PyTorch"
        line = (
            f"device: {name}, backend: {dist.get_backend()}, dtype: {args.dtype}, "
            f"kernels: {kernels}, tp: {args.tp}, dp: {self.mesh['dp'].size()}"
        )
        if device.type == "cuda" and shares_gpu():
            line += (
                "\nRanks share a GPU: the results hold, but the speed says nothing of a real run."
            )
        return line

    def step(self, step: int) -> tuple[float, float]:
        """One update. Returns the loss and the gradient norm."""
        args, replicas = self.args, self.mesh["dp"]
        replica = replicas.get_local_rank()
        ids = (
            self.corpus.batch(step, args.batch_size).chunk(replicas.size())[replica].to(self.device)
        )
        torch.manual_seed(int(np.random.default_rng([args.seed, step, replica, 1]).integers(2**63)))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            loss = self.model(ids, labels=ids).loss
        loss.backward()
        grad_norm = clip_grad_norm_(self.model, 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = args.lr * min(1.0, step / 10)
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss = loss.detach() / replicas.size()
        if replicas.size() > 1:
            dist.all_reduce(loss, group=replicas.get_group())
        return loss.item(), grad_norm.item()

    def run(self) -> None:
        args, reporter, losses = self.args, self.reporter, []
        reporter.say(self.describe())
        for step in range(1, args.steps + 1):
            start = time.perf_counter()
            loss, grad_norm = self.step(step)
            speed = args.batch_size * args.seq_len / (time.perf_counter() - start)
            reporter.record(step, loss, grad_norm, speed)
            losses.append(loss)
        reporter.close()
        reporter.say(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {args.steps} steps")
