"""Inference through a chain of layers with packed weights."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness.results import Work
from benchmarks.harness.workload import Contestant, Missing, Peers, Role, Workload, normal, scaled

BLOCK = 64


class Layer(NamedTuple):
    codes: np.ndarray
    steps: np.ndarray

    def weights(self) -> np.ndarray:
        return self.codes * np.repeat(self.steps, BLOCK, 0)


def _random_layer(seed: int, features: int, columns: int, bits: int) -> Layer:
    """Its outputs are about as large as its inputs."""
    rng, most = np.random.default_rng(seed), 2 ** (bits - 1) - 1
    codes = rng.integers(-most, most + 1, (features, columns), np.int8)
    steps = rng.uniform(0.5, 1.5, (features // BLOCK, columns)) / codes.std() / features**0.5
    return Layer(codes, steps.astype(np.float32))


def _chain(product: Callable[[Any, Any], jax.Array], x: jax.Array, weights: Any) -> jax.Array:
    return functools.reduce(product, weights, x)


def _unpacking(x: jax.Array, weight: Any) -> jax.Array:
    codes, steps = weight
    matrix = codes.astype(np.float32) * steps[:, None]
    return x @ matrix.reshape(x.shape[-1], -1).astype(x.dtype)


def _block_by_block(x: jax.Array, weight: Any) -> jax.Array:
    codes, steps = weight
    sums = jnp.einsum("rbk,bkn->brn", x.reshape(len(x), -1, BLOCK), codes.astype(x.dtype))
    return (sums * steps[:, None]).sum(0).astype(x.dtype)


def _streaming(size: int) -> Contestant:
    """Reads so many bytes. XLA does that fastest in the product of a matrix and a vector."""
    operands = normal(0, (size // 4096, 1024), "float32"), normal(1, (1024,), "float32")
    return Contestant("floor: memory", Role.FLOOR, operands, jnp.matmul, check=None)


def _in_onnxruntime(x: jax.Array, layers: Sequence[Layer], bits: int) -> Peers:
    if not importlib.util.find_spec("onnxruntime"):
        return [Missing("onnxruntime", "not installed; it comes with the extra onnx")]
    if jax.default_backend() != "cpu" or x.dtype != np.float32:
        return [Missing("onnxruntime", "it is timed only on the CPU, in float32")]
    import onnx
    import onnxruntime

    def product(index: int, level: int | None) -> tuple[Any, list[Any]]:
        layer, (features, columns) = layers[index], layers[index].codes.shape
        arrays, attributes = [layer.weights()], {}
        if level is not None:
            unsigned = (layer.codes.T.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
            fields = unsigned.reshape(columns, features // BLOCK, -1, 8 // bits)
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            arrays = [(fields << shifts).sum(-1, dtype=np.uint8), layer.steps.T.ravel()]
            sizes = {"K": features, "N": columns, "bits": bits, "block_size": BLOCK}
            attributes = {**sizes, "accuracy_level": level, "domain": "com.microsoft"}
        tensors = [onnx.numpy_helper.from_array(a, f"w{index}_{i}") for i, a in enumerate(arrays)]
        inputs = [f"x{index}", *(tensor.name for tensor in tensors)]
        operator = "MatMul" if level is None else "MatMulNBits"
        return onnx.helper.make_node(operator, inputs, [f"x{index + 1}"], **attributes), tensors

    def runner(level: int | None) -> Callable[[], Any]:
        nodes, tensors = zip(*(product(i, level) for i in range(len(layers))), strict=True)
        first, last = (
            [onnx.helper.make_tensor_value_info(f"x{index}", onnx.TensorProto.FLOAT, x.shape)]
            for index in (0, len(layers))
        )
        weights = [tensor for own in tensors for tensor in own]
        graph = onnx.helper.make_graph(nodes, "chain", first, last, weights)
        sets = [onnx.helper.make_opsetid(*own) for own in (("", 21), ("com.microsoft", 1))]
        model = onnx.helper.make_model(graph, opset_imports=sets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = os.cpu_count()
        # Its idle threads would otherwise spin on into the next contestant's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        inputs = {"x0": np.asarray(x)}
        return lambda: session.run(None, inputs)[0]

    return [
        Contestant("onnxruntime, float", Role.PEER, (), runner(None), jit=False),
        Contestant("MatMulNBits, exact inputs", Role.PEER, (), runner(1), jit=False),
        # It computes something else, so it is shown, and is no rival.
        Contestant("MatMulNBits, 8-bit inputs", Role.VARIANT, (), runner(4), check=None, jit=False),
    ]


def workload(
    dtype: str, rows: int, bits: int = 4, widths: tuple[int, int] = (768, 3072), depth: int = 24
) -> Workload:
    shapes = [widths, widths[::-1]] * (depth // 2)
    layers = [_random_layer(seed, *shape, bits) for seed, shape in enumerate(shapes)]
    x = normal(0, (rows, widths[0]), dtype)
    packed = [jax_ops.pack_weight(*layer, bits=bits, block_size=BLOCK) for layer in layers]
    size = sum(weight.nbytes for weight in packed)
    floats = [jnp.asarray(layer.weights(), dtype) for layer in layers]
    narrow = [
        (jnp.asarray(codes.reshape(len(steps), BLOCK, -1), f"int{bits}"), jnp.asarray(steps))
        for codes, steps in layers
    ]

    def contestant(name: str, role: Role, product: Any, weights: Any) -> Contestant:
        return Contestant(name, role, (x, weights), functools.partial(_chain, product))

    twin = functools.partial(jax_ops.quantized_matmul, implementation="xla")
    contestants = [
        contestant("jax_ops", Role.OURS, jax_ops.quantized_matmul, packed),
        contestant('implementation="xla"', Role.TWIN, twin, packed),
        contestant("float", Role.PLAIN, jnp.matmul, floats),
        contestant("float, transposed", Role.PLAIN, jnp.inner, [own.T for own in floats]),
        contestant("XLA's integers", Role.PLAIN, _unpacking, narrow),
        _streaming(size),
    ]
    if rows < BLOCK:  # With more, the sums of all blocks are larger than the weights.
        contestants.append(
            contestant("XLA's integers, by blocks", Role.PLAIN, _block_by_block, narrow)
        )
    about = f"x {x.shape}, {depth} layers of {widths[0]}x{widths[1]} at {bits} bits, forward only"
    peers = functools.partial(_in_onnxruntime, x, layers, bits)
    return Workload(about, contestants, x.nbytes, Work("B", size, size), peers)


def _for_a_gpu(dtype: str, size: float, rows: int) -> Workload:
    widths = BLOCK * scaled(64, size), BLOCK * scaled(224, size)
    return workload(dtype, rows, widths=widths, depth=6)


PACKED = {
    **{
        f"quantizedmatmul-{rows}": functools.partial(workload, rows=rows)
        for rows in (1, 2, 4, 8, 16, 17, 32, 64, 128, 256)
    },
    **{
        f"quantizedmatmul-{rows}-at-{bits}-bits": functools.partial(workload, rows=rows, bits=bits)
        for bits in (2, 8)
        for rows in (1, 256)
    },
}
GPU = {f"quantizedmatmul-{rows}": functools.partial(_for_a_gpu, rows=rows) for rows in (1, 8)}
