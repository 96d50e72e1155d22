"""Finds a model's submodules, by path or by glob."""

import fnmatch
from collections.abc import Iterator
from typing import Any, TypeVar

from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops.nnx._layers.parameters import children_of
from jax_ops.nnx._quantization.integer.kernels import PackedKernel

Model = TypeVar("Model", bound=nnx.Module)


def check_model(check: Checks, model: Any, may_be_integer: bool = False) -> None:
    if not isinstance(model, nnx.Module):
        check.refuse("model", "be an nnx.Module", type(model).__name__, TypeError)
    if not may_be_integer and (packed := modules(model, PackedKernel)):
        expected = "still have its float kernels, as before `to_integer`"
        check.refuse("model", expected, f"integers in {next(iter(packed))!r}")


def modules(model: nnx.Module, kind: Any = nnx.Module) -> dict[str, Any]:
    """The modules of a class, by their paths. A tied one comes once."""
    found = ((".".join(map(str, path)), module) for path, module in nnx.iter_modules(model))
    return {path: module for path, module in found if isinstance(module, kind)}


def change_class(module: nnx.Module, new_class: type) -> None:
    """Turns a module into one of another class, with the same attributes.

    A new module would have to be put into each of its parents, and a tied layer has several.
    """
    # NNX's own `__setattr__` would record `__class__` as one more attribute of the module.
    object.__setattr__(module, "__class__", new_class)


def select(
    check: Checks, name: str, model: nnx.Module, pattern: Any, must_match: bool = True
) -> set[str]:
    """The paths of the modules that a path, a glob or a module names, and of all within them."""
    known = modules(model)
    path_by_id = {id(module): path for path, module in known.items()}
    matches = [node for node in _nodes_named_by(model, pattern) if id(node) in path_by_id]
    if must_match and not matches:
        examples = ", ".join(repr(path) for path in list(known)[:12] if path)
        got = type(pattern).__name__ if isinstance(pattern, nnx.Module) else repr(pattern)
        check.refuse(name, f"name submodules of the model, such as {examples}", got)
    return {path_by_id[id(inner)] for match in matches for inner in modules(match).values()}


def _nodes_named_by(model: nnx.Module, pattern: Any) -> list[Any]:
    """They need not be modules of the model, or modules at all."""
    if isinstance(pattern, nnx.Module):
        return [pattern]
    if isinstance(pattern, tuple | list):
        return [_follow(model, pattern)]
    # A string is tried as a plain path too, since a key may contain a glob's special characters.
    nodes = [_follow(model, str(pattern).split("."))]
    for path, node in _every_path(model, (), ()):
        if path and fnmatch.fnmatchcase(path, str(pattern)):
            nodes.append(node)
    return nodes


def _follow(node: Any, names: Any) -> Any:
    """What lies at a path, or None."""
    for name in names:
        node = children_of(node).get(str(name))
    return node


def _every_path(
    node: Any, path: tuple[str, ...], ancestors: tuple[int, ...]
) -> Iterator[tuple[str, Any]]:
    """A tied layer has more paths than `iter_modules` gives."""
    yield ".".join(path), node
    ancestors += (id(node),)
    for name, child in children_of(node).items():
        if isinstance(child, nnx.Pytree | list | tuple | dict) and id(child) not in ancestors:
            yield from _every_path(child, (*path, name), ancestors)
