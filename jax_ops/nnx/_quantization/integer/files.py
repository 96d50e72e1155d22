"""An integer model in one safetensors file. docs/integer_models.md describes the format."""

import json
import os
import pathlib
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._core.unpromised import Tracer
from jax_ops.nnx._layers.parameters import placement_of
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.integer import conversion, description
from jax_ops.nnx._quantization.integer.kernels import PackedKernel
from jax_ops.nnx._quantization.paths import Model

FORMAT, VERSION = "jax_ops quantized model", "1"
# Those that safetensors gives back to NumPy, by its names for them.
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
}


def save_quantized(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Writes the packed codes, their steps and every other variable to one safetensors file.

    If the writing fails, an earlier file at that path stays whole.

    Args:
        model: From `quantize_model`, `to_integer` or `load_quantized`.
        path: The file, in a folder that exists.
    """
    import safetensors.numpy  # Here, since all else works with Flax alone.

    check, target = Checks("save_quantized"), pathlib.Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        error = IsADirectoryError if target.is_dir() else FileNotFoundError
        check.refuse("path", "name a file in a folder that exists", repr(os.fspath(path)), error)
    integer = conversion.convert(check, model)
    arrays = {}
    for name, leaf in _named_leaves(check, nnx.state(integer)):
        arrays[name] = np.array(_without_key_type(leaf), order="C", copy=None)
        if (dtype := arrays[name].dtype.name) not in _DTYPES.values():
            check.refuse(repr(name), "have a usual dtype, of 16 bits or more if a float", dtype)
    for name, packed in paths.modules(integer, PackedKernel).items():
        if packed.steps.dtype != np.float32:
            expected = "keep its steps in float32 (cast the model before you quantise it)"
            check.refuse(repr(name), expected, packed.steps.dtype)
    layers = json.dumps(description.describe(integer))
    checksum = _checksum(layers, {name: zlib.crc32(_bytes_of(x)) for name, x in arrays.items()})
    metadata = {"format": FORMAT, "version": VERSION, "layers": layers, "checksum": checksum}
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
        with open(unfinished := pathlib.Path(folder, "model"), "wb") as file:
            file.write(safetensors.numpy.save(arrays, metadata))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(target)


def load_quantized(model: Model, path: str | os.PathLike[str]) -> Model:
    """The integer model that `save_quantized` wrote. It never makes the float kernels.

    A file that is damaged, is of another kind or does not suit the model is a `ValueError`.

    Args:
        model: The float model, for its structure alone, so it may come from `nnx.eval_shape`. It
            is not changed. If its batch norms were folded before it was quantised, fold them here.
        path: The file.
    """
    import safetensors

    check = Checks(f"load_quantized, from {os.fspath(path)!r}")
    paths.check_model(check, model)
    open(path, "rb").close()  # Python's errors name the path, and those of safetensors do not.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _load(check, nnx.clone(model), file)
    except safetensors.SafetensorError as error:
        check.refuse(
            "the file", "be a whole safetensors file", f"a truncated or other one ({error})"
        )


def _load(check: Checks, model: Model, file: Any) -> Model:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        check.refuse("the file", "come from save_quantized", "a safetensors file of another kind")
    if (version := metadata.get("version")) != VERSION:
        expected = f"have format version {VERSION} (for a later one, upgrade jax_ops)"
        check.refuse("the file", expected, f"{version!r:.20}")
    try:
        description.restructure(check, model, json.loads(metadata["layers"]))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        if isinstance(error, ValueError) and str(error).startswith(check.op):
            raise
        check.refuse("the file", "describe its layers", f"a damaged description ({error!r:.200})")
    _expose_tables(model)
    definition, state = nnx.split(model)
    wanted = dict(_named_leaves(check, state))
    _check_names(check, set(wanted), set(file.keys()))
    leaves, checksums = [], {}
    for name, like in wanted.items():
        array = _read(check, file, name, like)
        checksums[name] = zlib.crc32(_bytes_of(array))
        leaves.append(_restore(array, like))
    if _checksum(metadata["layers"], checksums) != metadata.get("checksum"):
        check.refuse("the file", "match its checksum", "damaged contents")
    loaded = nnx.merge(definition, jax.tree.unflatten(jax.tree.structure(state), leaves))
    conversion.make_ready(loaded)
    return loaded


def _expose_tables(model: nnx.Module) -> None:
    """`nnx.eval_shape` leaves an attribute that is a plain array as a tracer, outside the state."""
    for module in paths.modules(model).values():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tracer):
                setattr(module, name, nnx.data(jax.ShapeDtypeStruct(value.shape, value.dtype)))


def _named_leaves(check: Checks, state: nnx.State) -> Iterator[tuple[str, Any]]:
    """In the order of the state's leaves. A variable may hold a pytree."""
    seen = set()
    values = jax.tree.map(
        lambda own: own.get_raw_value() if isinstance(own, nnx.Variable) else own,
        state,
        is_leaf=lambda own: isinstance(own, nnx.Variable),
    )
    for path, leaf in jax.tree.leaves_with_path(values):
        if (name := jax.tree_util.keystr(path, simple=True, separator=".")) in seen:
            check.refuse("model", "have distinct paths for its variables", f"{name!r} twice")
        seen.add(name)
        yield name, leaf


def _check_names(check: Checks, of_model: set[str], of_file: set[str]) -> None:
    sides = ("model", of_model - of_file), ("file", of_file - of_model)
    faults = [
        f"{len(names)} only in the {side}, such as {min(names)!r:.200}"
        for side, names in sides
        if names
    ]
    if faults:
        check.refuse("the model", "have the file's variables", " and ".join(faults))


def _read(check: Checks, file: Any, name: str, like: Any) -> np.ndarray:
    """The shape is checked first, so that the model bounds the memory."""
    wanted = jax.eval_shape(_without_key_type, like) if _is_key(like) else like
    header = file.get_slice(name)
    if (shape := tuple(header.get_shape())) != np.shape(wanted):
        expected = f"have shape {shape!r:.200} in the model, as in the file"
        check.refuse(repr(name), expected, np.shape(wanted))
    if (stored := header.get_dtype()) not in _DTYPES:
        check.refuse(repr(name), "have a dtype that save_quantized writes", stored)
    array = file.get_tensor(name)
    # A Python number has no dtype of its own, and `nnx.eval_shape` gives it JAX's default.
    found, own = map(jax.dtypes.canonicalize_dtype, (array.dtype, jnp.result_type(wanted)))
    if found != own:
        check.refuse(repr(name), f"have dtype {found} in the model, as in the file", own)
    return array


def _restore(array: Any, like: Any) -> Any:
    if isinstance(like, bool | int | float):
        return array.item()
    if isinstance(like, np.ndarray):
        return array  # JAX would narrow 64 bits to 32.
    value = jax.random.wrap_key_data(array, dtype=like.dtype) if _is_key(like) else array
    return jax.device_put(value, placement_of(like))


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_key_type(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(layers: str, of_arrays: dict[str, int]) -> str:
    numbers = np.array([of_arrays[name] for name in sorted(of_arrays)], "<u4")
    return f"{zlib.crc32(layers.encode() + numbers.tobytes()):08x}"
