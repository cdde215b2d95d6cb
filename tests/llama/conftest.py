import pytest

from tests.llama.peers import TINY, write_tiny
from tests.llama.published import PUBLISHED, write_published
from tests.llama.sparse import SPARSE, write_sparse


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with each of `TINY` as transformers saves it, and its results in NAME.pt."""
    root = tmp_path_factory.mktemp("tiny")
    for name in TINY:
        write_tiny(name, root)
    return root


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The same for `PUBLISHED`, with the logits of packed rows in NAME-packed.pt."""
    root = tmp_path_factory.mktemp("published")
    for name in PUBLISHED:
        write_published(name, root)
    return root


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    """The same for `SPARSE`, with the experts one by one in NAME and stacked in NAME-stacked."""
    root = tmp_path_factory.mktemp("sparse")
    for name in SPARSE:
        write_sparse(name, root)
    return root


@pytest.fixture(autouse=True)
def _on_the_pytorch_path(request):
    """These tests are about the model. Those on ranks choose the kernels with their mark."""
    if not request.node.get_closest_marker("ranks"):
        request.getfixturevalue("without_interpreter")
