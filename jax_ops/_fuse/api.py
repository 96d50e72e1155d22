"""`fuse` and `fusion_report`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._core.unpromised import Tracer
from jax_ops._fuse.plan import Plan
from jax_ops._fuse.report import FusionReport

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`f`, with the native kernels in place of its convolutions, norms and max pooling.

    It computes what `f` does, to rounding, whichever library wrote the layers. What it does not
    know for certain stays as it is. Use it inside `grad`, and under `jit`, since each call traces.

    Args:
        f: A pure function. Its arguments and results are pytrees, in which Python's own values
            stay as they are. For one that changes NNX modules, take `jax_ops.nnx.fuse`.

    Examples:
        >>> def layer(x, kernel):
        ...     axes = "NHWC", "HWIO", "NHWC"
        ...     y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, axes)
        ...     return jax.nn.relu(y - 1)
        >>> jax.jit(jax_ops.fuse(layer))(jnp.ones((1, 2, 2, 1)), jnp.ones((2, 2, 1, 1))).item()
        3.0
    """
    if not callable(f):
        Checks("fuse").refuse("f", "be a function", type(f).__name__, TypeError)

    # Without `updated`, a module that is given as `f` would lend the function all its attributes.
    @functools.wraps(f, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves: list[Any] = []
        structures = []

        def traced() -> list[jax.Array]:
            leaves[:], structure = jax.tree.flatten(f(*args, **kwargs))
            structures.append(structure)
            return [leaf for leaf in leaves if isinstance(leaf, Tracer)]

        # A constant comes out of the trace as one of JAX's literals, which are no arrays.
        arrays = map(jnp.asarray, Plan(jax.make_jaxpr(traced)()).run())
        results = [next(arrays) if isinstance(leaf, Tracer) else leaf for leaf in leaves]
        return jax.tree.unflatten(structures[0], results)

    return fused


def fusion_report(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """What `fuse(f)` would replace in a call with these arguments, and what it would leave alone.

    Nothing is computed, and NNX modules among the arguments are not changed.

    Args:
        f: As for `fuse` or `jax_ops.nnx.fuse`, and not yet fused.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
        **kwargs: Likewise.

    Examples:
        >>> model = nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0))
        >>> jax_ops.fusion_report(model, jnp.ones((1, 8, 8, 3))).counts["conv"]
        1
    """
    if not callable(f):
        Checks("fusion_report").refuse("f", "be a function", type(f).__name__, TypeError)
    if inspect.ismethod(f):  # Its module must be copied too, since the call may change it.
        f = jax.tree_util.Partial(f.__func__, f.__self__)
    leaves, structure = jax.tree.flatten((f, args, kwargs))
    arrays = {place: leaf for place, leaf in enumerate(leaves) if _is_traced(leaf)}

    def traced(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        given = [arrays.get(place, leaf) for place, leaf in enumerate(leaves)]
        f, args, kwargs = inputs = jax.tree.unflatten(structure, given)
        # The inputs count too, since the call may have changed a module among them.
        results = jax.tree.leaves((f(*args, **kwargs), inputs))
        return [leaf for leaf in results if isinstance(leaf, Tracer)]

    return FusionReport.of(Plan(jax.make_jaxpr(traced)(arrays)).found())


def _is_traced(argument: Any) -> bool:
    """NumPy's integers are not, since the function may use them as shapes or axes."""
    if isinstance(argument, np.ndarray):
        return jnp.issubdtype(argument.dtype, jnp.floating)
    return isinstance(argument, jax.Array | jax.ShapeDtypeStruct)
