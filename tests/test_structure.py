"""Imports point one way, private names stay where they belong, and public ones are documented."""

import ast
import functools
import inspect
import io
import re
import tokenize
import typing
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
ORDER = [
    "torch_internals",
    "host_reads",
    "host_memory",
    "kernels",
    "ops",
    "parallel",
    "graphs",
    "context",
    "fused",
    "layers",
    "interleave",
    "models",
    "checkpointing",
    "optim",
    "hf",
    "train",
    "compat",
    "testing",
    "__init__",
]


INTERNALS = Path("tpnorm/torch_internals")
# Python documents these, in spite of their underscores.
PUBLIC_IN_PYTHON = {"_replace", "_fields", "_asdict", "_field_defaults", "_make", "_exit"}
OF_TRANSFORMERS = {"_save"}  # a method of `Trainer` that our subclass calls


@functools.cache
def _trees():
    paths = sorted((ROOT / "tpnorm").rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text()) for path in paths}


def _nodes():
    for path, tree in _trees().items():
        for node in ast.walk(tree):
            yield path, node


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
        return part in (importer, "torch_internals", "host_reads")
    return ORDER.index(part) <= ORDER.index(importer)


def test_imports_follow_the_order_of_the_layout():
    wrong = []
    for path, node in _nodes():
        importer = path.parts[1].removesuffix(".py")
        assert importer in ORDER, f"{path} has no place in the order"
        parts = [part for part in _imported_parts(path, node) if not _may_import(importer, part)]
        wrong += [f"{path}:{node.lineno} imports {part}" for part in parts]
    assert not wrong


def _is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def _is_string(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _defined_names(tree):
    """Functions, classes, attributes and `__dict__` keys that the code makes, and its own marks."""
    for node in ast.walk(tree):
        stores = isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif stores and isinstance(node, ast.Name):
            yield node.id
        elif stores and isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr
        elif stores and isinstance(node, ast.Subscript) and _is_string(node.slice):
            yield node.slice.value
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "setdefault":
            yield from (key.value for key in node.args[:1] if _is_string(key))
        elif _is_string(node) and node.value.startswith("_tpnorm"):
            yield node.value


def _foreign_private_names(tree, own):
    """(line, name) for each private import, attribute or name in a string that is not in `own`.

    What modules and tensors have of themselves is torch's, even where the code assigns to it.
    """
    own = (own | PUBLIC_IN_PYTHON) - {*dir(torch.nn.Module()), *dir(torch.Tensor)}
    for node in ast.walk(tree):
        names, allowed = [], own
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            names = [part for alias in node.names for part in f"{module}.{alias.name}".split(".")]
            allowed = own if module.startswith("tpnorm") else ()
        elif isinstance(node, ast.Attribute):
            names = [node.attr]
            allowed = () if re.fullmatch(r"(torch|dist|nn|F)\.[\w.]+", ast.unparse(node)) else own
        elif _is_string(node) and re.fullmatch(r"[\w.]+", node.value):
            names = node.value.split(".")
        yield from ((node.lineno, n) for n in names if _is_private(n) and n not in allowed)


def _suffixes_of_f_strings(tree):
    """Such as the `_u` of f"{name}_u", which is the end of a name and no name."""
    strings = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    return {part.value for node in strings for part in node.values[1:] if _is_string(part)}


def test_private_names_of_torch_are_used_in_one_module():
    own = OF_TRANSFORMERS | {
        name
        for p, tree in _trees().items()
        if p.parent != INTERNALS
        for name in _defined_names(tree)
    }
    wrong = [
        f"{path}:{line} uses {name}"
        for path, tree in _trees().items()
        if path.parent != INTERNALS
        for line, name in _foreign_private_names(tree, own | _suffixes_of_f_strings(tree))
    ]
    assert not wrong, f"these belong in {INTERNALS}"


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("import torch._dynamo.config", ["_dynamo"]),
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("from torch.utils import _pytree as trees", ["_pytree"]),
        ("importlib.import_module('torch.distributed._tensor')", ["_tensor"]),
        ("_C = torch._C", ["_C"]),
        ("x._local_tensor = y", ["_local_tensor"]),
        ("getattr(module, '_orig_mod', None)", ["_orig_mod"]),
        ("self._parameters = {}", ["_parameters"]),
        ("self._group = group; layer._group.size", []),
        ("module.__dict__['_mark'] = 1; module._mark", []),
        ("spec._replace(eps=0).__class__", []),
    ],
)
def test_the_search_for_private_names(code, found):
    tree = ast.parse(code)
    assert [name for _, name in _foreign_private_names(tree, set(_defined_names(tree)))] == found


def test_the_trainer_uses_no_private_attribute_of_the_library():
    trainer = {path: tree for path, tree in _trees().items() if path.parts[1] == "train"}
    own = {name for tree in trainer.values() for name in _defined_names(tree)}
    assert not [
        f"{path}:{line} uses {name}"
        for path, tree in trainer.items()
        for line, name in _foreign_private_names(tree, own | _suffixes_of_f_strings(tree))
    ]


# These know nothing of a model, so the trainer may share them with the library.
PLUMBING = {
    "tpnorm.fused.loss": {"IGNORE_INDEX"},
    "tpnorm.ops.backend": {"uses_triton"},
    "tpnorm.ops.checks": {"check_id_range"},
    "tpnorm.ops.fp8.formats": {"check_fp8_device"},
    "tpnorm.parallel": {"comm", "guard"},
    "tpnorm.parallel.agreement": {"Peers"},
    "tpnorm.parallel.group": {"Group"},
    "tpnorm.parallel.parameters": {"as_gradient", "describe"},
}


def test_the_trainer_reaches_the_layers_by_public_names():
    public = {name for module, name in _public() if module == "tpnorm"}
    of_layers = {"kernels", "ops", "graphs", "parallel", "fused", "layers"}
    imports = [
        (node.module, alias.name)
        for path, node in _nodes()
        if path.parts[1] == "train" and isinstance(node, ast.ImportFrom)
        if of_layers.intersection(_imported_parts(path, node))
        for alias in node.names
    ]
    assert ("tpnorm.graphs.step", "graph_step") in imports
    assert not [
        f"{module}.{name}"
        for module, name in imports
        if name not in public | PLUMBING.get(module, set())
    ]


def test_no_forward_takes_a_private_keyword():
    """Whatever a module needs must also reach it through a wrapper that knows nothing of tpnorm."""
    arguments = [
        (f"{path}:{node.lineno}", argument.arg)
        for path, node in _nodes()
        if isinstance(node, ast.FunctionDef) and node.name in ("forward", "__call__")
        for argument in (*node.args.args, *node.args.kwonlyargs)
    ]
    assert "row_offset" in {name for _, name in arguments}
    assert not [(place, name) for place, name in arguments if name.startswith("_")]


def _exempt_from_formatter(source):
    """The lines with a comment that turns the formatter off, except in a kernel's signature."""
    if "fmt:" not in source:
        return []
    signatures = {
        line
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        and any(
            ast.unparse(decorator).startswith("triton.jit") for decorator in node.decorator_list
        )
        for line in range(node.lineno, node.body[0].lineno)
    }
    return [
        token.start[0]
        for token in tokenize.generate_tokens(io.StringIO(source).readline)
        if token.type == tokenize.COMMENT
        and (directive := re.search(r"fmt:\s*(skip|off)", token.string))
        and (directive[1] == "off" or token.start[0] not in signatures)
    ]


def test_the_formatter_decides_all_lines_but_the_signatures_of_kernels():
    function = "def add(x):  # fmt: skip\n    return x  # fmt: skip\n"
    assert _exempt_from_formatter(function) == [1, 2]
    assert _exempt_from_formatter(f"@triton.jit\n{function}") == [3]
    folders = ("tpnorm", "tests", "benchmarks", "examples", "launch")
    assert not [
        f"{path.relative_to(ROOT)}:{line}"
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        for line in _exempt_from_formatter(path.read_text())
    ]


def _public():
    """Each name in an `__all__`, with its module."""
    for path, node in _nodes():
        if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith("__all__"):
            module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
            yield from ((module, name) for name in ast.literal_eval(node.value))


def _arguments(value):
    """Of a function, or of a class's constructors and public methods."""
    functions = [value]
    if inspect.isclass(value):
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("tpnorm")]
        names = {name for kind in own for name in vars(kind) if not name.startswith("_")}
        functions += [getattr(value, name) for name in names - set(dir(torch.nn.Module))]
        functions += [value.forward] if hasattr(value, "forward") else []
    for function in filter(callable, functions):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                for options in typing.get_args(parameter.annotation):  # Unpack[a TypedDict]
                    yield from options.__annotations__
            elif not parameter.name.startswith("_") and parameter.name not in ("self", "args"):
                yield parameter.name


def _code_in_docs(*more):
    text = "\n".join(page.read_text() for page in (*ROOT.glob("docs/*.md"), *more))
    return "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def test_every_public_name_and_argument_is_documented():
    documented, public = set(re.findall(r"\w+", _code_in_docs())), list(_public())
    assert ("tpnorm", "rms_norm") in public
    missing = [f"{module}.{name}" for module, name in public if name not in documented]
    for module, name in public:
        if ".compat" not in module and name != "LlamaConfig":  # these have their peers' arguments
            arguments = set(_arguments(getattr(import_module(module), name)))
            missing += [f"{name}({argument})" for argument in arguments - documented]
    assert not missing


def test_docs_and_examples_import_only_public_names():
    code = _code_in_docs(ROOT / "README.md")
    text = "\n".join([code, *(p.read_text() for p in ROOT.glob("examples/*.py"))])
    imports = re.findall(r"^from (tpnorm[\w.]*) import (.*)", text, re.M)
    used = {(module, name) for module, names in imports for name in names.split(", ")}
    assert used and not used - set(_public())
