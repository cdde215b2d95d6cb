import pytest

from tests.llama.peers import TINY, write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with each of `TINY` as transformers saves it, and its results in NAME.pt."""
    root = tmp_path_factory.mktemp("tiny")
    for name in TINY:
        write_tiny(name, root)
    return root
