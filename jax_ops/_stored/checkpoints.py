"""Turns layer checkpoints of format 1 into format 2.

Only `LSQ` differs. In format 1 its step is `|initial_scale + scale|`. Format 2 has `log_scale` in
place of `scale`, and the further statistic `fitted`. So neither a loader that goes by names nor one
that goes by position takes an old checkpoint for a new one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._ops.lsq.grid import LEAST_STEP

Path = tuple[Any, ...]

_OWN_QUANTIZERS = "weight_quantizer", "input_quantizer"
_check = Checks("upgrade_state")


def upgraded(state: Any, notes_errors: bool) -> Any:
    """With `notes_errors`, as in NNX, each kernel's quantiser also gets its `trained_error`."""
    if not isinstance(state, Mapping):
        _check.refuse("state", "be an nnx.State or nested dicts", type(state).__name__, TypeError)
    nodes = dict(_mappings(state, ()))
    owners = [path for path, node in nodes.items() if "scale" in node and "opt_state" not in path]
    changes: dict[Path, dict[str, Any]] = {}
    quantizers = set()
    for path, node in nodes.items():
        if "initial_scale" not in node or "fitted" in node:
            continue
        if (owner := _owner_of(path, owners)) is None:
            expected = 'hold the parameters too, beside the statistics or under "params"'
            _check.refuse("state", expected, f"no `scale` for {_joined(path)}")
        new = upgrade_variables(node["initial_scale"], nodes[owner]["scale"], _joined(owner))
        changes[owner] = {"scale": None, "log_scale": new.pop("log_scale")}
        if notes_errors and path[-1:] == ("weight_quantizer",):
            new["trained_error"] = unknown_error(new["fitted"], changes[owner]["log_scale"])
        changes.setdefault(path, {}).update(new)
        quantizers.add(owner)
    for path in set(owners) - quantizers:
        if path and path[-1] in _OWN_QUANTIZERS:
            got = f"no `initial_scale` for {_joined(path)}"
            expected = (
                "hold the batch statistics too, which are part of a step. Upgrade each copy of the "
                'parameters with its own, and keep an optimiser\'s state under "opt_state"'
            )
            _check.refuse("state", expected, got)
    for path, node in nodes.items():
        if "opt_state" in path and "scale" in node and _likest(path, owners) in quantizers:
            changes[path] = {
                "scale": None,
                "log_scale": jax.tree.map(jnp.zeros_like, node["scale"]),
            }
    return _changed(state, (), changes)


def upgrade_variables(initial_scale: Any, scale: Any, name: str) -> dict[str, Any]:
    """One `LSQ`'s new variables. Each is an array, or in a box such as an `nnx.Variable`."""
    (first,), (learned,) = jax.tree.leaves(initial_scale), jax.tree.leaves(scale)
    if isinstance(first, jax.ShapeDtypeStruct):
        _check.refuse("state", "hold arrays: restore it without a target", f"a shape at {name}")
    xp: Any = jnp if isinstance(first, jax.Array) else np
    first, learned = xp.asarray(first), xp.asarray(learned)
    is_set = first.astype(np.float32) > 1.01 * LEAST_STEP
    step = xp.abs(first.astype(np.float32) + learned.astype(np.float32))
    # The whole step becomes the first one, since a logarithm would not give its very bits back. A
    # parameter that is too small to change it still tells `calibrate` that it was learned.
    trace = max(2.0**-60, float(jnp.finfo(learned.dtype).smallest_subnormal))
    arrays = {
        "initial_scale": xp.where(is_set, xp.maximum(step, 2 * LEAST_STEP), 0).astype(np.float32),
        "fitted": is_set.astype(np.float32),
        "log_scale": xp.where(is_set & (learned != 0), trace, learned).astype(learned.dtype),
    }
    boxes = {"initial_scale": initial_scale, "fitted": initial_scale, "log_scale": scale}
    return {
        key: jax.tree.unflatten(jax.tree.structure(boxes[key]), [arrays[key]]) for key in arrays
    }


def unknown_error(fitted: Any, log_scale: Any) -> Any:
    """A `trained_error` that lets a learned step clip as much as it does."""
    is_learned = any(leaf.any() for leaf in jax.tree.leaves(log_scale))
    return jax.tree.map(lambda like: 0 * like + np.float32(is_learned), fitted)


def _children(node: Any) -> Any:
    if isinstance(node, Mapping):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def _mappings(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, Mapping):
        yield path, node
    for key, child in _children(node):
        yield from _mappings(child, (*path, key))


def _owner_of(path: Path, owners: list[Path]) -> Path | None:
    """Where a statistic's parameter is. Linen and a split state keep the two apart."""
    elsewhere = ((*path[:place], "params", *path[place + 1 :]) for place in range(len(path)))
    return next((own for own in (path, *elsewhere) if own in owners), None)


def _likest(path: Path, candidates: list[Path]) -> Path | None:
    """An optimiser's state repeats the paths of the parameters, under some keys of its own."""

    def common_end(other: Path) -> int:
        pairs = list(zip(reversed(path), reversed(other), strict=False))
        return next((n for n, (one, two) in enumerate(pairs) if str(one) != str(two)), len(pairs))

    return max(candidates, key=common_end, default=None)


def _joined(path: Path) -> str:
    return repr("/".join(map(str, path)))


def _changed(node: Any, path: Path, changes: Mapping[Path, Mapping[str, Any]]) -> Any:
    """A copy of the containers, with entries replaced, added, or removed where they are None."""
    children = {key: _changed(child, (*path, key), changes) for key, child in _children(node)}
    if isinstance(node, Mapping):
        own = changes.get(path, {})
        entries = {k: v for k, v in (children | dict(own)).items() if k not in own or v is not None}
        return type(node)(entries)  # type: ignore[call-arg]
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(children.values())
    return node
