import pytest

from tests.ops.accuracy import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
