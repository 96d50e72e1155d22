"""Writes models as ONNX, and runs them in onnxruntime."""

import collections
import functools
import pathlib
import tempfile
import timeit

import numpy as np
import onnx
import onnxruntime
from flax import nnx

from examples.pretrained.resnet import logit_error
from examples.pretrained.task import predict
from jax_ops.nnx import to_onnx


def start(path: pathlib.Path) -> tuple[onnxruntime.InferenceSession, collections.Counter[str]]:
    """A session, and how often each operator is in the graph that it runs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would warn that the fused graph suits only this machine.
    with tempfile.NamedTemporaryFile(suffix=".onnx") as fused:
        options.optimized_model_filepath = fused.name
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return session, collections.Counter(
            node.op_type for node in onnx.load(fused.name).graph.node
        )


def compare(
    models: dict[str, nnx.Module],
    example: np.ndarray,
    held_out: list[np.ndarray],
    out: pathlib.Path,
) -> None:
    print("In onnxruntime:   size  integer convolutions  batch of 8  logit error  against JAX")
    exact = None
    for name, model in models.items():
        path = out.with_name(f"{out.stem}_{name}.onnx")
        onnx.save(to_onnx(model, example), path)
        session, operators = start(path)
        feeds = [{session.get_inputs()[0].name: batch} for batch in held_out]
        logits = np.concatenate([session.run(None, feed)[0] for feed in feeds])
        in_jax = np.concatenate([predict(model, batch) for batch in held_out])
        exact = in_jax if exact is None else exact
        seconds = min(
            timeit.repeat(functools.partial(session.run, None, feeds[0]), number=1, repeat=7)
        )
        size, convolutions = path.stat().st_size / 1e6, operators["QLinearConv"]
        errors = "".join(f"{logit_error(logits, other):13.3f}" for other in (exact, in_jax))
        print(f"{name:<12}{size:7.1f} MB{convolutions:22}{seconds * 1e3:9.0f} ms{errors}")
