"""The public names and signatures are a promise: add to `public_api.txt`, but change nothing in it."""

import ast
import dataclasses
import inspect
from pathlib import Path

import jax_cudnn as jc
from jax_cudnn import interop, linen, nnx

PACKAGE = Path(jc.__file__).parent


def spell(fn):
    """A signature with no annotations, and with the names of defaults that are functions or types."""

    def bare(p):
        name = getattr(p.default, "__name__", None) if p.default is not p.empty else None
        return p.replace(annotation=p.empty, default=name or p.default)

    return str(inspect.Signature([bare(p) for p in inspect.signature(fn).parameters.values() if p.name != "self"]))


def describe(name, item):
    """A function's signature, or those of the methods that our classes define."""
    if not inspect.isclass(item) or issubclass(item, tuple):
        return [name + spell(item)]
    ours = [cls for cls in item.__mro__ if cls.__module__.startswith("jax_cudnn")]
    if dataclasses.is_dataclass(item):  # A Linen layer. Flax adds fields of its own.
        own = {field for cls in ours for field in inspect.get_annotations(cls)} - {"parent", "name"}
        fields = [
            f"{f.name}={getattr(f.default, '__name__', f.default)}" for f in dataclasses.fields(item) if f.name in own
        ]
        return [
            f"{name}({', '.join(fields).replace(f'={dataclasses.MISSING}', '')})",
            f"{name}.__call__{spell(item.__call__)}",
        ]
    public = lambda method: method in ("__init__", "__call__") or not method.startswith("_")
    methods = [(method, fn) for cls in ours for method, fn in vars(cls).items() if inspect.isfunction(fn)]
    return [f"{name}.{method}{spell(fn)}" for method, fn in methods if public(method)]


def public_api():
    names = [(f"{m.__name__}.{name}", getattr(m, name)) for m in (jc, interop, nnx, linen) for name in m.__all__]
    return [line for name, item in names for line in describe(name, item)]


def test_names_and_signatures():
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    operations = {api.parent.name for api in PACKAGE.glob("_*/api.py")}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0]
        for root, *inside in imports(path):
            assert root != "jax" or not any(name.startswith("_") for name in inside), f"{path} uses JAX's internals"
            if root == "jax_cudnn" and part in {"_core", "_cuda", *operations}:
                assert inside[:1] in ([part], ["_core"], *[["_cuda"]] * (part != "_core")), (path, inside)
                assert "api" not in inside or path.name == "__init__.py", (path, inside)
            elif root == "jax_cudnn":
                assert not operations.intersection(inside), (path, inside)
                assert part != "interop" or not {"nnx", "linen"}.intersection(inside), (path, inside)
