"""Writes models as ONNX, and runs them in onnxruntime."""

import functools
import pathlib
import tempfile
import timeit

import numpy as np
import onnx
import onnxruntime
from flax import nnx

from examples.pretrained.task import Predictor, Task, describe, logit_error, predict
from jax_ops.nnx import to_onnx


def load(path: pathlib.Path) -> Predictor:
    session = onnxruntime.InferenceSession(path)
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0]


def count_integer_layers(path: pathlib.Path) -> tuple[int, int]:
    """The convolutions and matrix products on integers, in the graph that onnxruntime runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would warn that the fused graph suits only this machine.
    with tempfile.NamedTemporaryFile(suffix=".onnx") as fused:
        options.optimized_model_filepath = fused.name
        onnxruntime.InferenceSession(path, options)
        operators = [node.op_type for node in onnx.load(fused.name).graph.node]
    return operators.count("QLinearConv"), operators.count("QGemm")


def compare(
    models: dict[str, nnx.Module], task: Task, example: np.ndarray, prefix: pathlib.Path
) -> None:
    print("In onnxruntime:   size  integer convolutions  and products  one batch  against JAX")
    batch = task.held_out[0]
    for name, model in models.items():
        path = prefix.with_name(f"{prefix.name}_{name}.onnx")
        onnx.save(to_onnx(model, example), path)
        convolutions, products = count_integer_layers(path)
        run = load(path)
        seconds = min(timeit.repeat(functools.partial(run, batch), number=1, repeat=5))
        against_jax = logit_error(run(batch), np.asarray(predict(model, batch)))
        print(
            f"{name:<12}{path.stat().st_size / 1e6:7.1f} MB{convolutions:22}{products:14}"
            f"{seconds * 1e3:8.0f} ms{against_jax:13.2g}  {describe(task.score(run))}",
            flush=True,
        )
    print()
