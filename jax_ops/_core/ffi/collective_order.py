"""Gives a branch that fails a fixed place among a program's collectives.

On the CPU, each device runs independent operations in any order. One could fail while another has
already entered a later collective, where it would wait until XLA aborts the process. But XLA starts
all that holds a collective in one order. So the branch gets a collective after its failure, which
never runs. A GPU runs its operations in order anyway.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._core import unpromised
from jax_ops._core.ffi import backends
from jax_ops._core.ffi.partitioner import shard_program
from jax_ops._core.ffi.shard import all_reduce
from jax_ops._core.unpromised import HloSharding, Primitive, ir, mlir, stablehlo


def among_collectives(flag: jax.Array) -> jax.Array:
    """For use within a lowering, on a bool scalar that is never computed."""
    return _collective_p.bind(flag)


def _any_device(flag: jax.Array, groups: list[list[int]]) -> jax.Array:
    return all_reduce(flag.astype(np.int32), groups) > 0


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, flag: Any) -> Any:
    groups = unpromised.automatic_groups(ctx)
    if len(groups) > 1:  # Under `shard_map`, a program may hold collectives over the manual axes.
        across = functools.partial(_any_device, groups=np.transpose(groups).tolist())
        return mlir.lower_fun(across, multiple_results=False)(ctx, flag)
    if len(groups[0]) == 1:
        return [flag]
    # Otherwise only a partitioner may add one.
    devices = ir.StringAttr.get(json.dumps(groups))
    return stablehlo.CustomCallOp(
        [flag.type], [flag], call_target_name=backends.COLLECTIVE, backend_config=devices
    ).results


def _replicated(description: bytes) -> HloSharding:
    return unpromised.sharding_of(np.array(json.loads(description)[0]))


def _partition(*call: Any) -> tuple[bytes, Sequence[HloSharding], HloSharding]:
    *_, description = call
    run = functools.partial(_any_device, groups=json.loads(description))
    program = shard_program(run, [jax.ShapeDtypeStruct((), bool)], "cpu")
    return program, [_replicated(description)], _replicated(description)


_collective_p = Primitive("jax_ops_collective")
_collective_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_collective_p, lambda ctx, flag: [flag])
mlir.register_lowering(_collective_p, _lower_for_cpu, "cpu")
unpromised.register_partitioner(
    backends.COLLECTIVE, _partition, lambda *call: _replicated(call[-1])
)
