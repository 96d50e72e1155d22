"""Results and gradients have the same bits on every run, and for any number of threads."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import _self_check
from tests.support import registry
from tests.support.processes import run_function


def step(function, *args):
    y, vjp = jax.vjp(function, *args)
    return y, vjp(jnp.sin(y))


def print_digests():
    """Of each array of two runs."""
    runs = {
        trial.name: _self_check.prepare(trial, "ffi", jax.devices("cpu")[0])
        for trial in _self_check.trials()
    }
    for op in registry.NAMES:
        for key, (function, *args) in (
            registry.entry(op).long_sums(np.random.default_rng(0)).items()
        ):
            compiled = jax.jit(functools.partial(step, function))
            runs[f"{op}-{key}"] = functools.partial(compiled, *args)
    for name, run in runs.items():
        for index, pair in enumerate(zip(*map(jax.tree.leaves, (run(), run())), strict=True)):
            print(
                f"{name}[{index}]",
                *(hashlib.md5(np.asarray(x).tobytes()).hexdigest() for x in pair),
            )


def test_bits_do_not_depend_on_the_run_or_the_number_of_threads():
    """With XLA's default flags and one device, since the pool has a thread for each at least."""
    # XLA also plans by the number of threads, so each process must compile for itself.
    options = {"default_flags": True, "JAX_ENABLE_COMPILATION_CACHE": "0"}
    first, *others = (
        run_function(print_digests, NPROC=count, **options).splitlines() for count in "127"
    )
    assert len(first) > 50 and all(once == again for _, once, again in map(str.split, first))
    for other in others:
        assert [line.split()[0] for line in first if line not in other] == []
