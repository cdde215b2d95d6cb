"""The benchmark of `parallelize` runs, and finds about the saved bytes of `Llama`."""

import pytest

from tests.test_benchmarks import run_tiny


@pytest.mark.slow
def test_saved_bytes(tmp_path):
    pytest.importorskip("transformers")
    _, cases = run_tiny("parallelize", tmp_path, "--rounds", "0", "--case", "llama")
    saved = {stack: result["saved_bytes"] for stack, result in cases["llama"].items()}
    assert 0 < saved["parallelize"] <= 1.3 * saved["Llama"] < saved["transformers"]
