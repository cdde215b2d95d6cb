"""Compares modules on several ranks with one process. For tests marked `ranks`."""

import functools
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import tpnorm
from tpnorm.parallel.group import Group
from tpnorm.testing import twins as _twins
from tpnorm.testing.diagnosis import error_floor, relative_error
from tpnorm.testing.parity import compare

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = ["group", "mesh"]

randomise, twins = _twins.randomise, _twins.twins


@functools.cache
def grid(dp=1):
    shape = (dp, dist.get_world_size() // dp)
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("dp", "tp"))


def tp_group(kind, dp=1):
    if kind == "none":
        return None
    if kind == "group" and dp == 1:
        return dist.group.WORLD
    return grid(dp)["tp"] if kind == "mesh" else grid(dp).get_group("tp")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def own(x, dim=0):
    """This rank's slice."""
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def assert_same(got, want, bound=1e-5):
    """Each tensor's relative error, with a floor for those that are tiny beside the rest."""
    if isinstance(want, torch.Tensor):
        got, want = {"": got}, {"": want}
    assert got.keys() == want.keys()
    floor = error_floor(want)
    for name, tensor in want.items():
        assert got[name].shape == tensor.shape, name
        error = relative_error(got[name], tensor, floor)
        assert error <= bound, f"{name} is off by {error:.1e}"


def assert_replicated(x, group=None):
    copies = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(copies, x.detach().contiguous(), group)
    assert all(torch.equal(copy, copies[0]) for copy in copies)


def run(module, x, upstream, seed=1, call=None, **options):
    """The output, and the gradients of `x` and the parameters, from one forward and backward."""
    x = x.detach().requires_grad_(x.is_floating_point())
    torch.manual_seed(seed)
    out = (module if call is None else call)(x, **options)
    out.backward(upstream)
    return out.detach(), x.grad, tpnorm.full_grads(module)


def keeping_shape(module):
    """The parity check takes a shard or the whole as output. This insists on the input's shape."""

    def check(module, args, output):
        assert output.shape == args[0].shape

    module.register_forward_hook(check)
    return module


def assert_parity(whole, sharded, x):
    """`assert_gradient_parity` on shards, for modules that a test prepares or looks at later."""
    world = Group(dist.group.WORLD)
    compare(whole, keeping_shape(sharded), [x], {}, world, True, 0, 1e-5)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name()
        if name.startswith(("c10d::", "_c10d_functional::")):
            kind = next(k for k in ("allreduce", "allgather", "reduce_scatter", "") if k in name)
            tensors = [a[0] if isinstance(a, list) else a for a in args[:2]]
            whole = max((t for t in tensors if isinstance(t, torch.Tensor)), key=torch.numel)
            self.events.append((kind or name, whole.nbytes, whole.dtype))
        elif name in ("aten::mm", "aten::addmm", "aten::addmm_"):
            self.events.append(("product", 0, None))
        return func(*args, **(kwargs or {}))


@contextmanager
def recording():
    """Collectives and matrix products in order, as (kind, bytes of the whole tensor, dtype)."""
    with _Recorder() as recorder:
        yield recorder.events


def count(events, kind):
    return sum(event[0] == kind for event in events)


@contextmanager
def saved_bytes(module):
    """The sizes of the storages that autograd saves, without the module's parameters."""
    local = [getattr(p, "_local_tensor", p) for p in module.parameters()]
    weights, sizes = {t.untyped_storage().data_ptr() for t in local}, {}

    def pack(tensor):
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes
