"""`fuse` for functions that take and change NNX modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._fuse import api

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`jax_ops.fuse`, for a function that takes and changes NNX modules, or for a module itself.

    Changes to them, such as batch statistics and the counts of random streams, carry over as from
    `nnx.jit`. As there, a module that `f` only closes over must not be changed.

    Args:
        f: A function, or a module that can be called.

    Examples:
        >>> model = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
        >>> y = jax_ops.nnx.fuse(model)(jnp.array([[0.0, 2.0], [4.0, 2.0]]))
        >>> model.mean[...].tolist()
        [1.0, 1.0]
    """
    if not callable(f):
        Checks("nnx.fuse").refuse("f", "be a function", type(f).__name__, TypeError)
    # A module's method changes that module, so the module has to go along as an argument.
    is_method = inspect.ismethod(f) and isinstance(f.__self__, nnx.Module)
    function, bound = (f.__func__, [f.__self__]) if is_method else (f, [])  # type: ignore[attr-defined]

    @functools.wraps(f, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        tag = object()

        def pure(trees: Any) -> Any:
            own, args, kwargs = inputs = nnx.from_tree(trees, ctxtag=tag, is_inner=True)
            return nnx.to_tree((inputs, own(*args, **kwargs)), ctxtag=tag)

        inputs = function, (*bound, *args), kwargs
        with nnx.update_context(tag):
            trees = api.fuse(pure)(nnx.to_tree(inputs, ctxtag=tag))
            return nnx.from_tree(trees, ctxtag=tag, is_inner=False)[1]

    return fused
