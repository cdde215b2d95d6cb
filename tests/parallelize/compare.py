"""A parallelized model beside the plain one."""

import copy
import warnings

import pytest
import torch

import tpnorm
from tests.parity import DEVICE, tp_group

pytest.importorskip("transformers")
from benchmarks.families.tiny import Results, tiny_batch, tiny_model

BOUND = 2e-4  # the rounding of a whole model, in its least exact tensor


def small(family="llama", **changes):
    return tiny_model(family, **{"num_hidden_layers": 2} | changes)


def pair(model, kind="mesh", dp=1):
    """The plain model on the device, and a parallelized copy of it that began on the CPU."""
    start = DEVICE if kind == "none" else "cpu"  # with no group, a model stays where it is
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "these sublayers run whole")
        parallel = tpnorm.parallelize(copy.deepcopy(model).to(start), tp_group(kind, dp))
    return model.to(DEVICE), parallel


def assert_same_results(parallel, plain, batch=None, bound=BOUND):
    batch = batch or tiny_batch(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error, name = Results(parallel, batch).largest_error(Results(plain, batch))
    assert error <= bound, f"{name} is off by {error:.1e}"


def packed(lengths=(3, 2, 4)):
    batch = tiny_batch(DEVICE, rows=1, length=sum(lengths))
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    ids = batch["input_ids"]
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}
