"""Finds a model's submodules, by path or by glob."""

import fnmatch
from collections.abc import Iterator
from typing import Any, TypeVar

from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops.nnx._layers.parameters import children_of

Model = TypeVar("Model", bound=nnx.Module)


def check_model(check: Checks, model: Any) -> None:
    if not isinstance(model, nnx.Module):
        check.refuse("model", "be an nnx.Module", type(model).__name__, TypeError)


def modules(model: nnx.Module, kind: Any = nnx.Module) -> dict[str, Any]:
    """The modules of a class, by their paths. A tied one comes once."""
    found = ((".".join(map(str, path)), module) for path, module in nnx.iter_modules(model))
    return {path: module for path, module in found if isinstance(module, kind)}


def change_class(module: nnx.Module, new_class: type) -> None:
    """In place, so that a layer which is used twice stays one layer."""
    object.__setattr__(module, "__class__", new_class)


def select(
    check: Checks, name: str, model: nnx.Module, pattern: Any, must_match: bool = True
) -> set[str]:
    """The paths of the modules that a path, a glob or a module names, and of all within them."""
    known = modules(model)
    paths = {id(module): path for path, module in known.items()}
    if isinstance(pattern, nnx.Module):
        matches = [pattern]
    elif isinstance(pattern, tuple | list):
        matches = [_follow(model, pattern)]
    else:
        matches = [_follow(model, str(pattern).split("."))]
        every = _every_path(model, (), ())
        matches += [
            node for path, node in every if path and fnmatch.fnmatchcase(path, str(pattern))
        ]
    matches = [match for match in matches if id(match) in paths]
    if must_match and not matches:
        examples = ", ".join(repr(path) for path in list(known)[:12] if path)
        got = type(pattern).__name__ if isinstance(pattern, nnx.Module) else repr(pattern)
        check.refuse(name, f"name submodules of the model, such as {examples}", got)
    return {paths[id(inner)] for match in matches for inner in modules(match).values()}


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
