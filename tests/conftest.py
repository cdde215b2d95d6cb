"""One suite for every machine. Without a GPU, the Triton kernels run under the interpreter."""

import collections
import contextlib
import gc
import importlib.util
import os

import pytest
import torch

from tests.ranks import Pools

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    importlib.import_module("tests.interpreter").speed_up()
if not torch.cuda.is_available():
    # Inductor would try each vector instruction set, in a process of its own that imports torch.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    # gloo's thread that polls the sockets spins on a lock whose holder it has just preempted. Under
    # this policy, which all later threads and processes inherit, one that wakes preempts no other.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
gc.set_threshold(100_000)  # torch has so many objects that collecting often takes much of the time

LARGEST_QUICK_WORLD = 2
# On a GPU, tests are dealt by file to lanes, which run side by side. A rank that waits in a
# collective keeps its turn on a shared GPU, and so delays every launch of every other process.
# Therefore few lanes have ranks, apart from those that mostly wait for torch.compile.
LANES = {"ranks2": 2, "ranks2-compile": 3, "trainer": 3} if torch.cuda.is_available() else {}


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist then hands the tests out in the order below


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of one world size together, so that they share its processes.

    They come first, so that single tests fill the end of the run. Larger worlds are `slow` without
    saying so.
    """
    files = collections.defaultdict(dict)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if kind := _kind_of_lane(item):
            lane = files[kind].setdefault(item.path, len(files[kind])) % LANES.get(kind, 1)
            item.add_marker(pytest.mark.xdist_group(f"{kind}-{lane}"))
        if (_world_size(item) or 0) > LARGEST_QUICK_WORLD:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: -(_world_size(item) or 0))


def _kind_of_lane(item):
    """None for a test that any process may take."""
    if size := _world_size(item):
        return f"ranks{size}-compile" if LANES and "compile" in item.name else f"ranks{size}"
    return "trainer" if LANES and item.path.parent.name == "train" else None


def _world_size(item):
    if not item.get_closest_marker("ranks"):
        return None
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("world") or item.get_closest_marker("ranks").args[0]


_pools = Pools()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test marked `ranks` on every rank of a world: of the mark's size, or of `world`.

    Without a GPU the ranks take the PyTorch path, which is faster, unless the mark has `interpret`.
    """
    size = _world_size(pyfuncitem)
    if size is None:
        _pools.close()
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    interpret = pyfuncitem.get_closest_marker("ranks").kwargs.get("interpret", False)
    _pools.run(size, pyfuncitem.function, arguments, interpret)
    return True


def pytest_sessionfinish():
    _pools.close()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_interpreter(monkeypatch):
    """For a test that is not about the kernels: a CPU then takes the far quicker PyTorch path."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
