"""Imports point one way, and public names are documented."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = ["kernels", "ops", "parallel", "layers", "llama", "train", "compat", "testing", "__init__"]


def _nodes():
    for path in sorted((ROOT / "tpnorm").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT), node


def _imported_parts(path, node):
    """The parts of tpnorm that a statement imports. The package's own names are `__init__`."""
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
        names = [f"{module}.{alias.name}" for alias in node.names]
    for package, part, *_ in (f"{name}.".split(".") for name in names):
        if package == "tpnorm":
            yield part if part in ORDER else "__init__"


def _may_import(importer, part):
    if importer in ("kernels", "parallel") or part == "compat":
        return part == importer
    return ORDER.index(part) <= ORDER.index(importer)


def test_imports_follow_the_order_of_the_layout():
    wrong = []
    for path, node in _nodes():
        importer = path.parts[1].removesuffix(".py")
        assert importer in ORDER, f"{path} has no place in the order"
        parts = [part for part in _imported_parts(path, node) if not _may_import(importer, part)]
        wrong += [f"{path}:{node.lineno} imports {part}" for part in parts]
    assert not wrong


def test_every_public_name_is_documented():
    text = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    code = re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)
    documented = set(re.findall(r"\w+", " ".join(code)))
    public = [
        (str(path), name)
        for path, node in _nodes()
        if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith("__all__")
        for name in ast.literal_eval(node.value)
    ]
    assert ("tpnorm/__init__.py", "rms_norm") in public
    assert not [entry for entry in public if entry[1] not in documented]
