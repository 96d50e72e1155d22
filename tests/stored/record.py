"""Records what users store, so that later releases can be held to it.

`python -m tests.stored.record FOLDER [NAME ...]` writes each op's exported programs and each
layer's checkpoint, or only those named. test_stored.py loads them.
"""

import itertools
import pathlib
import sys

import jax
import numpy as np

import jax_ops
from jax_ops._core.refusal import refuse_if
from tests.stored.checkpoints import linen_layers, nnx_layers, record_linen, record_nnx
from tests.support import registry
from tests.support.stored_inputs import TREE, two_by_two, values


def programs():
    """Those of every op's entry, and one that may raise an error."""
    found = {"refusal": (lambda x: 2 * refuse_if({"x is too large": x > 9}, x), values(8, 3))}
    for name in registry.NAMES:
        found |= registry.entry(name).programs()
    return found


def record_program(function, *args):
    y, vjp = jax.vjp(function, *args)
    dy = values(*y.shape, seed=1)
    arrays = {"y": y, "dy": dy}
    for index, (arg, gradient) in enumerate(zip(args, vjp(dy), strict=True)):
        arrays |= {f"argument_{index}": arg, f"gradient_{index}": gradient}
    specs = [jax.P(("a", "b")), *[jax.P()] * (len(args) - 1)]
    sharded = [jax.NamedSharding(two_by_two(), spec) for spec in specs]
    jitted = {"single": jax.jit(function), "sharded": jax.jit(function, in_shardings=sharded)}
    for platform, layout in itertools.product(("cpu", "cuda"), jitted):
        export = jax.export.export(
            jitted[layout], platforms=[platform], disabled_checks=jax_ops.export_checks()
        )
        serialised = export(*args).serialize(vjp_order=1)
        arrays[f"{platform}_{layout}"] = np.frombuffer(serialised, np.uint8)
    return arrays


def record_octree_argument():
    """A program that takes a tree also stores the names and order of the tree's arrays."""
    function = jax.jit(lambda tree: tree.input_features("LP"))
    program = jax.export.export(function, platforms=["cpu", "cuda"])(TREE).serialize()
    return {"program": np.frombuffer(program, np.uint8), "y": function(TREE)}


def main(folder, *names):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out of the files.
    kinds = {
        "programs": (record_program, programs()),
        "trees": (record_octree_argument, {"octree_argument": ()}),
        "nnx": (record_nnx, nnx_layers()),
        "linen": (record_linen, linen_layers()),
    }
    for kind, (record, table) in kinds.items():
        for name in table.keys() & set(names or table):
            path = pathlib.Path(folder, kind, f"{name}.npz")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:  # What a release stored is never recorded again.
                np.savez_compressed(file, **record(*table[name]))


if __name__ == "__main__":
    main(*sys.argv[1:])
