"""Lets XLA shard a kernel's call along its batch axes.

Under automatic sharding, nobody knows which axes are cut until XLA compiles the program. So where
it has several devices, a kernel lowers to a placeholder on the whole arrays. XLA hands that to
`_partition` with the shardings that it has found, and gets back the program of one shard.

The placeholder describes the call in JSON, and refers to nothing in this process. So it can be
exported and cached, which JAX's `custom_partitioning` cannot. That JSON is a stored format.
"""

import concurrent.futures
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._core import unpromised
from jax_ops._core.ffi import backends
from jax_ops._core.ffi.custom_call import CustomCall
from jax_ops._core.ffi.shard import Tiling, run_shard
from jax_ops._core.unpromised import HloSharding, ir, mlir, stablehlo
from jax_ops._version import __version__


def lower_placeholder(call: CustomCall, groups: list[list[int]], ctx: Any, *operands: Any) -> Any:
    """A last operand counts the devices. Cut into single numbers, it tells each its position."""
    counter = np.arange(len(groups[0]), dtype=np.int32)
    # Nothing reads "build". It keeps a compilation cache from serving another build's shards.
    build = f"{backends.BACKENDS[call.platform].prefix}{__version__}"
    description = {"call": dataclasses.asdict(call), "groups": groups, "build": build}
    op = stablehlo.CustomCallOp(
        [_tensor_type(aval) for aval in ctx.avals_out],
        [*operands, unpromised.replicated_constant(counter, groups)],
        call_target_name=backends.PLACEHOLDER,
        backend_config=ir.StringAttr.get(json.dumps(description)),
    )
    operand_shapes = [aval.shape for aval in ctx.avals_in]
    op.attributes["sdy.sharding_rule"] = unpromised.shardy_rule(
        call.batch_shape([*ctx.avals_in, *ctx.avals_out]),
        operand_shapes,
        [aval.shape for aval in ctx.avals_out],
        unrelated_operands=[counter.shape],
    )
    return op.results


def _tensor_type(aval: Any) -> Any:
    return ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))


def _plan(
    description: bytes, buffers: Sequence[Any], shardings: Sequence[HloSharding]
) -> tuple[CustomCall, Tiling]:
    """Takes the sharding of the buffer that is cut into most pieces along the batch axes."""
    stored = json.loads(description)
    call, groups = CustomCall(**stored["call"]), stored["groups"]
    batch = call.batch_shape(buffers)
    tilings = []
    for buffer, sharding in zip(buffers, shardings, strict=True):
        found = Tiling(batch, unpromised.grid_of(sharding, len(batch), groups), groups)
        tilings.append(Tiling(batch, found.grid_for(buffer.shape[: len(batch)]), groups))
    return call, min(tilings, key=lambda tiling: tiling.grid.shape[-1])


def _shardings(tiling: Tiling, buffers: Sequence[Any]) -> list[HloSharding]:
    return [unpromised.sharding_of(tiling.grid_for(buffer.shape)) for buffer in buffers]


def _operand_types(shapes: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """Without the counter."""
    return [unpromised.types_of(shape)[0] for shape in shapes[:-1]]


def _partition(
    operand_shapes: Sequence[Any],
    operand_shardings: Sequence[HloSharding],
    result_shape: Any,
    result_sharding: HloSharding,
    description: bytes,
) -> tuple[bytes, list[HloSharding], HloSharding]:
    """One shard's program, and the shardings to which XLA must bring its operands and results."""
    operands, results = _operand_types(operand_shapes), unpromised.types_of(result_shape)
    found = [*operand_shardings[:-1], *unpromised.split_sharding(result_shape, result_sharding)]
    call, tiling = _plan(description, operands + results, found)
    if call.platform not in backends.BACKENDS:
        raise ValueError(
            f"jax_ops: this program needs {call.platform} kernels, which are not built"
        )
    run = functools.partial(run_shard, call, tiling, operands, results)
    types = [*map(tiling.shard_type, operands), jax.ShapeDtypeStruct((1,), np.int32)]
    program = shard_program(run, types, call.platform)
    counter_sharding = unpromised.sharding_of(tiling.grid.reshape(-1, 1))
    return (
        program,
        [*_shardings(tiling, operands), counter_sharding],
        unpromised.join_shardings(result_shape, _shardings(tiling, results)),
    )


def shard_program(function: Callable[..., Any], types: Sequence[Any], platform: str) -> bytes:
    """A function as the text that a partitioner gives to XLA."""

    def lower() -> bytes:
        with jax.enable_x64(True):
            traced = jax.jit(function, keep_unused=True).trace(*types)
            return traced.lower(lowering_platforms=(platform,)).as_text().encode()

    # A new thread has none of the caller's settings, such as a mesh or a trace in progress.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lower).result()


def _infer_sharding(
    operand_shapes: Sequence[Any],
    operand_shardings: Sequence[HloSharding],
    result_shape: Any,
    description: bytes,
) -> HloSharding:
    """Only GSPMD, which came before Shardy, asks for this."""
    operands, results = _operand_types(operand_shapes), unpromised.types_of(result_shape)
    found = [*operand_shardings[:-1], *[None] * len(results)]
    _, tiling = _plan(description, operands + results, found)
    grids = (tiling.grid_for(result.shape) for result in results)
    shardings = [unpromised.sharding_of(grid, tiling.groups) for grid in grids]
    return unpromised.join_shardings(result_shape, shardings)


unpromised.register_partitioner(backends.PLACEHOLDER, _partition, _infer_sharding)
