import pytest
import torch

from tests.ops.accuracy import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def much_gpu_memory():
    """For tensors of 2^31 elements. Other workers on this GPU get the memory back afterwards."""
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()
