"""Joins the ranks that torchrun started, on the best device that there is."""

import atexit
import gc
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tpnorm.parallel.agreement import Peers

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_DEVICE_FILES = Path("/dev")


class RunError(Exception):
    """A reason to stop, which all ranks raise at the same point."""


class DataError(RunError):
    """Samples cannot be read. The weights are those of the last step, and can still be saved."""


class RankError(Exception):
    """A reason to stop that only one rank knows, while the others may be in a collective."""


def all_ranks(device: torch.device) -> Peers:
    """Return all ranks as `Peers`, whose `agreeing()` turns one's refusal into a `RunError`."""
    return Peers([dist.group.WORLD], device, refusal=RunError)


def ranks_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose_device(asked: str | None) -> str:
    """Return "cuda" or "cpu", given the value of `--device`."""
    if asked == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if _machine_has_gpu():
        try:
            torch.cuda.init()  # fails, and says why
        except (AssertionError, RuntimeError) as error:
            raise ValueError(
                f"this machine has a GPU that torch {torch.__version__} cannot use. Install a "
                "driver and a torch that fit each other, or pass --device cpu to train without "
                f"the GPU. torch says: {error}"
            ) from error
        return "cuda"
    if asked == "cuda":
        raise ValueError("--device cuda: torch finds no GPU")
    return "cpu"


def _machine_has_gpu() -> bool:
    """Whether this process was given a GPU, whether or not CUDA can start on it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    # torch counts GPUs through the driver's management library, which an old driver has too. A
    # CPU build of torch counts none, but the driver's device files are still there.
    device_files = _DEVICE_FILES.glob("nvidia[0-9]*")
    return torch.cuda.device_count() > 0 or any(os.access(path, os.R_OK) for path in device_files)


def favour_collectives() -> None:
    """Let NCCL's kernels have the first SMs that come free. Call this before any group is made."""
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")


def _connect_to_store(on_one_node: bool, limit: timedelta) -> tuple[dist.Store, int, int]:
    """Return the store in which the ranks meet, this rank, and the number of ranks."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    torchrun_hosts_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if on_one_node and os.environ["RANK"] == "0" and not torchrun_hosts_it:
        # torch would listen on every interface. Its rendezvous shares this server while it lives.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = socket.create_server((host, port)).detach()
        _server = dist.TCPStore(
            host, port, None, True, multi_tenant=True, master_listen_fd=listener
        )
    store, rank, world_size = next(dist.rendezvous("env://", timeout=limit))
    # torchrun's store may hold its own keys, and the addresses from before a restart. Only the
    # ranks of one node have the same count of restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if on_one_node else ""
    return dist.PrefixStore(f"tpnorm{attempt}", store), rank, world_size


@contextmanager
def joined(timeout: float, use_gpu: bool) -> Iterator[torch.device]:
    """Make the default process group, over NCCL or gloo, and yield this rank's device.

    Without torchrun, the group has one rank. The ranks of a single node talk over loopback.
    """
    limit = timedelta(seconds=timeout)
    on_one_node = int(os.environ.get("WORLD_SIZE", 1)) == ranks_per_node()
    if on_one_node:
        os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    store, rank, world_size = _connect_to_store(on_one_node, limit)

    if use_gpu:
        # End the process when a collective times out. torchrun's mode, 1, first aborts the
        # communicator, and that waits for ever for a CUDA graph that hangs.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
        # NCCL can hang on buffers that it has registered for a CUDA graph, and it cannot register
        # the allocator's expandable segments.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if _node_shares_gpus(store, rank, device):
            # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
            os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{rank}"
            if on_one_node:
                os.environ.setdefault("NCCL_IB_DISABLE", "1")
    else:
        device = torch.device("cpu")
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)

    dist.init_process_group(
        "nccl" if use_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=limit,
        device_id=device if use_gpu else None,
    )
    yield device
    # Not after an error: the other ranks may be inside a collective, and this would wait for them.
    dist.destroy_process_group()


def count_devices(device: torch.device) -> int:
    """Return the run's number of devices, which ranks may share. All ranks call this."""
    if device.type != "cuda":
        return dist.get_world_size()
    return len(set(all_ranks(device).gather(_gpu_name(device))))


def _gpu_name(device: torch.device) -> str:
    """Name a GPU by its PCI address and its node. Containers on two nodes may share a host name."""
    gpu: Any = torch.cuda.get_device_properties(device)
    node = f"{socket.gethostname()}-{os.environ.get('GROUP_RANK', 0)}"
    return f"{node}/{gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"


def _node_shares_gpus(store: dist.Store, rank: int, device: torch.device) -> bool:
    """Whether two ranks of this node have the same GPU.

    Seeing fewer GPUs than ranks does not settle it. Under `torchrun --virtual-local-rank` each rank
    sees only its own, as device 0. So the ranks compare their GPUs, before NCCL starts.
    """
    local_size = ranks_per_node()
    if local_size <= torch.cuda.device_count():
        return False
    store.set(f"gpus/{rank}", _gpu_name(device))
    first = rank - rank % local_size  # a node's ranks are consecutive
    return len({store.get(f"gpus/{first + index}") for index in range(local_size)}) < local_size


def _let_gloo_finish() -> None:
    """Give gloo's threads time to end. One that frees a tensor while Python exits aborts it.

    The threads end with their group, but DTensor's caches keep a mesh's groups alive.
    """
    gc.collect()
    time.sleep(0.2)
