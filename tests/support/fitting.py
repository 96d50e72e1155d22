"""Compares a fitted model with a calibrated one."""

import jax
import numpy as np
from flax import nnx

from jax_ops.nnx import calibrate, fit_rounding, quantize_model
from tests.support.arrays import f64, normal


def correlated(rng, shape):
    """Neighbours along every axis but the first resemble each other, as in real activations."""
    x = normal(rng, shape)
    for axis in range(1, len(shape)):
        x = x.cumsum(axis)
    return x / x.std()


def distance(found, expected):
    return np.linalg.norm(f64(found) - f64(expected)) / np.linalg.norm(f64(expected))


def snapshot(model):
    leaves = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))
    return [np.array(leaf) for leaf in leaves]


def errors_of(model, seen, unseen, call=None, **options):
    """Those of the results on `unseen`, after `calibrate` and after `fit_rounding`."""
    errors, run = [], call or (lambda model, batch: model(batch))
    for prepare in (calibrate, fit_rounding):
        quantized = quantize_model(model, **options)
        prepare(quantized, seen, call=call)
        errors.append(np.mean([distance(run(quantized, x), run(model, x)) for x in unseen]))
    return errors
