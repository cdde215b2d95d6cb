"""The Python samples in the README and the docs run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/migrating.md"])
def test_samples_run(page, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    if page == "docs/migrating.md":
        pytest.importorskip("transformers")
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    for sample in samples:
        exec(sample, {"__name__": "sample"})
