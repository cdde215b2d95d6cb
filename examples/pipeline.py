"""Trains a small Llama with pipeline, data and tensor parallelism, and exports it.

torchrun --nproc-per-node 4 examples/pipeline.py runs/pipeline --pp 2 --tp 2 --schedule zero-bubble

The ranks that are left over are FSDP2's. They use GPUs if there is one for each, or else the CPU.
The losses are the same at any size and with any schedule.
"""

import argparse
import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

import tpnorm

STEPS, ROWS, LENGTH, MICRO_BATCHES = 5, 16, 32, 4
CONFIG = tpnorm.LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=8,
    num_attention_heads=4,
)
SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,  # one stage on each rank
    "interleaved": pipelining.ScheduleInterleaved1F1B,  # two
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,  # two
}


def build_stage(index: int, count: int, mesh: DeviceMesh, device: torch.device) -> tpnorm.Llama:
    torch.manual_seed(0)  # before each stage, which then has its part of this seed's model
    model = tpnorm.Llama(CONFIG, tp_group=mesh["tp"], stage=(index, count), device=device)
    tpnorm.coalesce_grad_reduce(model)
    if mesh["dp"].size() > 1:
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=False)
    return model


def train(out: str, schedule_name: str, mesh: DeviceMesh, device: torch.device) -> None:
    pp, dp = mesh["pp"], mesh["dp"]
    count = pp.size() * (1 if schedule_name == "1f1b" else 2)
    indices = range(pp.get_local_rank(), count, pp.size())
    models = [build_stage(index, count, mesh, device) for index in indices]
    stages = [
        pipelining.PipelineStage(model, index, count, device, group=pp.get_group())
        for index, model in zip(indices, models, strict=True)
    ]
    schedule = SCHEDULES[schedule_name](
        stages[0] if schedule_name == "1f1b" else stages,
        MICRO_BATCHES,
        loss_fn=lambda loss, _labels: loss,  # the last stage has computed it
    )
    optimizer = torch.optim.AdamW([p for model in models for p in model.parameters()], lr=3e-3)

    text = torch.tensor(list(Path(__file__).read_bytes()), device=device)
    for step, tokens in enumerate(text.split(ROWS * LENGTH)[:STEPS], 1):
        ids = tokens.view(dp.size(), -1, LENGTH)[dp.get_local_rank()]
        losses: list[torch.Tensor] = []
        schedule.step(input_ids=ids, labels=ids, target=ids, losses=losses)
        norm = tpnorm.clip_grad_norm_(models, 1.0, pp_group=pp)
        optimizer.step()
        optimizer.zero_grad()
        if losses:  # only the last stage has them
            loss = torch.cat(losses).detach().mean() / dp.size()
            dist.all_reduce(loss, group=dp.get_group())
            if dist.get_rank() == dist.get_world_size() - 1:
                print(f"step {step}: loss {loss:.4f}, gradient norm {norm:.4f}", flush=True)
    models[0].save_pretrained(out, other_stages=models[1:], pp_group=pp)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the folder for the trained model")
    parser.add_argument("--pp", type=int, default=2)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    args = parser.parse_args()
    replicas, left_over = divmod(int(os.environ["WORLD_SIZE"]), args.pp * args.tp)
    if left_over or ROWS % (replicas * MICRO_BATCHES):
        parser.error("the number of ranks must be --pp times --tp, times 1, 2 or 4 replicas")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    shape, names = (args.pp, replicas, args.tp), ("pp", "dp", "tp")
    train(
        args.out, args.schedule, init_device_mesh(device.type, shape, mesh_dim_names=names), device
    )
    dist.destroy_process_group()
    gc.collect()  # frees the groups, whose gloo threads could otherwise abort Python's exit


if __name__ == "__main__":
    main()
