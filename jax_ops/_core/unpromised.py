"""Everything that jax_ops takes from JAX beyond its promised API.

These are tested on the oldest and the newest JAX. If a later one moves any of them, importing or
lowering fails with an error; nothing here falls back to a guess.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

try:
    from jax._src.xla_bridge import register_plugin_callbacks
    from jax.core import ShapedArray, Tracer
    from jax.extend import source_info_util
    from jax.extend.core import Literal, Primitive, jaxprs_in_params, subjaxprs
    from jax.extend.mlir import ir as _ir
    from jax.extend.mlir.dialects import stablehlo as _stablehlo
    from jax.interpreters import ad, batching, mlir
    from jax.interpreters.partial_eval import dce_rules
    from jaxlib import xla_client
    from jaxlib._jax import register_custom_call_target
except ImportError as error:
    raise ImportError(
        f"jax_ops does not work with jax {jax.__version__}, which lacks a part that it uses: "
        f"{error}. Upgrade jax_ops, or install an earlier jax."
    ) from error

__all__ = [
    "Literal",
    "Primitive",
    "ShapedArray",
    "Tracer",
    "ad",
    "batching",
    "ir",
    "jaxprs_in_params",
    "mlir",
    "stablehlo",
    "subjaxprs",
]

# JAX fills these two modules in as it runs, so type checkers find them empty.
ir: Any = _ir
stablehlo: Any = _stablehlo

Shape = tuple[int, ...]
HloSharding = Any
_MANUAL, _REPLICATED = xla_client.OpSharding.Type.MANUAL, xla_client.OpSharding.Type.REPLICATED


def automatic_groups(ctx: mlir.LoweringRuleContext) -> list[list[int]]:
    """The groups of devices over each of which XLA may yet spread a call.

    There is one group, except under `shard_map`, where there is one for each manual shard.
    """
    context: Any = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return [list(range(context.num_devices))]
    sizes = context.mesh.shape
    manual = [axis for axis, name in enumerate(sizes) if name in context.manual_axes]
    devices = np.arange(context.mesh.size).reshape(tuple(sizes.values()))
    devices = np.moveaxis(devices, manual, range(len(manual)))
    return devices.reshape(np.prod(devices.shape[: len(manual)], dtype=int), -1).tolist()


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def varying_axes(value: Any) -> frozenset[Any]:
    """Under `shard_map`, the mesh axes along which an array, or its type, differs."""
    aval = value if isinstance(value, ShapedArray) else jax.typeof(value)
    return aval.manual_axis_type.varying


def run_equation(equation: Any, *operands: Any) -> list[Any]:
    """One equation of a jaxpr, by itself."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


@contextlib.contextmanager
def in_place_of(equation: Any, *calls: Any) -> Iterator[None]:
    """What is traced here gets the equation's mesh, and its line and scopes in errors and profiles.

    `calls` are the equations that it was taken out of, innermost first.
    """
    scopes = source_info_util.current_name_stack()
    for own in reversed((equation, *calls)):
        scopes += own.source_info.name_stack
    source = source_info_util.user_context(equation.source_info.traceback, name_stack=scopes)
    with source, equation.ctx.manager:
        yield


def is_offloaded(equation: Any) -> bool:
    """Whether `compute_on` has marked it. Later versions of JAX wrap it in a call of their own."""
    return bool(getattr(equation.ctx, "compute_type", None))


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its constants. JAX keeps some closed over them, and others not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def register_pruning(primitive: Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes the results in use and the equation, and gives the operands in use and its rest.

    Some versions of JAX pass more between those two arguments.
    """
    dce_rules[primitive] = lambda is_used, *others: rule(is_used, others[-1])


def register_at_once(name: str, handler: Any) -> None:
    """Raises here if XLA refuses the handler. JAX's own way waits for the backend to start."""
    register_custom_call_target(name, handler, "cpu", api_version=1)


def register_partitioner(
    target: str, partition: Callable[..., Any], infer_sharding: Callable[..., HloSharding]
) -> None:
    """As `custom_partitioning` does, but by a name that means the same in every process."""
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=partition,
        infer_sharding_from_operands=infer_sharding,
    )
    register()
    register_plugin_callbacks(register)


def types_of(shape: Any) -> list[jax.ShapeDtypeStruct]:
    """The arrays of one of XLA's shapes, which may be a tuple."""
    parts = shape.tuple_shapes() if shape.is_tuple() else [shape]
    return [jax.ShapeDtypeStruct(part.dimensions(), part.numpy_dtype()) for part in parts]


def split_sharding(shape: Any, sharding: HloSharding) -> list[HloSharding]:
    return sharding.tuple_elements() if shape.is_tuple() else [sharding]


def join_shardings(shape: Any, parts: Sequence[HloSharding]) -> HloSharding:
    return xla_client.HloSharding.tuple_sharding(shape, parts) if shape.is_tuple() else parts[0]


def grid_of(sharding: HloSharding, rank: int, groups: list[list[int]]) -> np.ndarray:
    """A group's devices by their shard on each of the first `rank` axes, and then on a last axis.

    They are numbered within the group.
    """
    if sharding is None or not sharding.is_tiled():
        return np.arange(len(groups[0])).reshape(*(1,) * rank, -1)
    tiles, kinds = sharding.tile_assignment_dimensions(), sharding.subgroup_types()
    grid = np.reshape(sharding.tile_assignment_devices(), tiles)
    if _MANUAL in kinds:  # While it propagates shardings, GSPMD still shows every group.
        grid = grid.take(0, kinds.index(_MANUAL) - len(kinds))
        grid = np.argsort(np.ravel(groups))[grid] % len(groups[0])
    return grid.reshape(*tiles[:rank], -1)


def sharding_of(grid: np.ndarray, groups: Sequence[Sequence[int]] = ()) -> HloSharding:
    """For an array with an axis for each of the grid's but the last, which holds its replicas.

    With several `groups`, it is the sharding over all of them, and otherwise that within one.
    """
    kinds = [_REPLICATED]
    if len(groups) > 1:
        grid, kinds = np.moveaxis(np.array(groups)[:, grid], 0, -2), [_MANUAL, _REPLICATED]
    devices = np.ascontiguousarray(grid, np.int64)
    return xla_client.HloSharding.subgroup_with_device_ordering(devices, kinds)


def replicated_constant(value: np.ndarray, groups: list[list[int]]) -> Any:
    constant: Any = mlir.ir_constant(value)
    if len(groups) > 1 and not jax.config.values.get("jax_use_shardy_partitioner", True):
        # Under a partly manual shard_map, GSPMD aborts on a constant that nothing has annotated.
        sharding = sharding_of(np.arange(len(groups[0])).reshape(*(1,) * value.ndim, -1), groups)
        annotation = stablehlo.CustomCallOp([constant.type], [constant], "Sharding")
        annotation.attributes["mhlo.sharding"] = ir.StringAttr.get(str(sharding))
        return annotation.result
    return constant


def shardy_rule(
    batch: Shape,
    operands: Sequence[Shape],
    results: Sequence[Shape],
    unrelated_operands: Sequence[Shape],
) -> Any:
    """Says that buffers are sharded alike along the batch axes that they follow."""
    sizes = list(batch)

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(shape: Shape, related: bool = True) -> str:
        names = []
        for axis, extent in enumerate(shape):
            if related and axis < len(batch) and extent == batch[axis]:
                names.append(name(axis))
            else:
                names.append(name(len(sizes)))
                sizes.append(extent)
        return f"[{', '.join(names)}]"

    inputs = [*map(factors, operands), *(factors(shape, False) for shape in unrelated_operands)]
    mapping = f"({', '.join(inputs)})->({', '.join(map(factors, results))})"
    legend = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<{mapping} {{{legend}}}, custom>")
