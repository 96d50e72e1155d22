"""Calls each handler with buffers that do not fit together, which it must refuse."""

import jax
import numpy as np

from jax_ops._core.ffi import custom_call
from tests.support.kernels import kernel_calls


def assert_mismatches_are_refused(function, arguments, free_axes, monkeypatch):
    """Each real call is made again directly, with one buffer changed."""
    calls, bind = {}, custom_call._custom_call_p.bind

    def record(*operands, target, results, attributes, **rest):
        types = [(x.shape, x.dtype) for x in operands]
        calls[target] = types + list(results), len(operands), dict(attributes)
        return bind(*operands, target=target, results=results, attributes=attributes, **rest)

    monkeypatch.setattr(custom_call._custom_call_p, "bind", record)
    jax.jit(function).lower(*arguments)
    assert calls
    for target, (types, operands, attributes) in calls.items():
        (kernel,) = kernel_calls(f"custom_call @{target}")
        if kernel == "ordered_sum" and kernel not in free_axes:  # It has a test of its own.
            continue
        assert handler_accepts(target, types, operands, attributes)
        accepted = set()
        for index, (shape, dtype) in enumerate(types):
            if dtype == np.uint8:  # Scratch, which may have any size that is enough.
                continue
            changes = {"rank": ((*shape, 2), dtype), "dtype": (shape, np.dtype(np.uint8))}
            for axis in (axis for axis in range(-len(shape), 0) if shape[axis] > 1):
                changes[axis] = tuple(shape - np.eye(len(shape), dtype=int)[axis]), dtype
            for name, changed in changes.items():
                others = [*types[:index], changed, *types[index + 1 :]]
                if handler_accepts(target, others, operands, attributes):
                    accepted.add((index, name))
        assert accepted <= free_axes.get(kernel, set()), (kernel, types)


def handler_accepts(target, types, operands, attributes):
    results = [jax.ShapeDtypeStruct(*buffer) for buffer in types[operands:]]
    typed = {
        name: np.asarray(value, np.float64 if isinstance(value, float) else np.int64)[()]
        for name, value in attributes.items()
    }
    try:
        buffers = (np.zeros(*buffer) for buffer in types[:operands])
        jax.block_until_ready(jax.ffi.ffi_call(target, results)(*buffers, **typed))
    except (ValueError, RuntimeError) as error:
        assert "INVALID_ARGUMENT: jax_ops_" in str(error)
        return False
    return True
