"""Prints what the CUDA kernels' main loops cost, and fails if one exceeds its budget.

The figures are read from the built module's code for sm_90, so they need no card.
"""

import dataclasses
import functools
import pathlib
import re
import sys
import unittest.mock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops._core.ffi import backends
from jax_ops._ops.batch_norm import op as batch_norm_op
from tools.gpu import sass

ARCHITECTURE = 90
LEAST_WARPS = 8  # On the small multiprocessor.


@dataclasses.dataclass(frozen=True)
class Multiprocessor:
    shared_bytes: int
    threads: int

    def blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Each quarter has 16,384 registers, given in eights. A block costs a further kilobyte."""
        warps = 4 * (16384 // (32 * -(-registers // 8) * 8))
        by_memory = self.shared_bytes // (shared_bytes + 1024)
        return min(warps * 32 // threads, self.threads // threads, by_memory)


SMALL = Multiprocessor(100 * 1024, 1536)  # sm_86, sm_89 and sm_120.
H100 = Multiprocessor(228 * 1024, 2048)


@dataclasses.dataclass(frozen=True)
class Budget:
    label: str
    kernel: str  # A pattern of the mangled name.
    target: str  # Whose host code gives the size of a block.
    most: float  # Instructions for each element, or for each MMA.
    # The elements that a wide load stands for; None to count MMAs.
    elements: float | None = 8
    dtype: str = "bfloat16"
    channels: int = 128


def _lsq(kernel: str, convention: str, backward: bool) -> Budget:
    number = ("lsq", "megengine", "torch").index(convention)
    pattern = rf"{kernel}INS_8BFloat16E\w*ConventionE{number}EEELb{backward:d}"
    direction = "backward" if backward else "forward"
    label = f"LSQ {direction}, {kernel}, {convention}"
    return Budget(label, pattern, f"lsq_{direction}", *((32, 4) if backward else (24, 8)))


def _product(kernel: str, dtype: str, channels: int, most: float) -> Budget:
    stored = {"bfloat16": "NS_8BFloat16E", "float32": "f"}[dtype]
    target = "forward" if kernel == "Convolve" else "weight_gradient"
    label = f"{kernel}, {channels} channels" + ", TF32" * (dtype == "float32")
    pattern = rf"{kernel}\w*ArithmeticI{stored}Lb0EEELi{channels}E"
    return Budget(label, pattern, f"sparse_conv_{target}", most, None, dtype, channels)


def _norm_pass(number: int, name: str, elements: float) -> Budget:
    pattern = rf"NormaliseRowsINS_8BFloat16E\w*PassE{number}"
    return Budget(f"Batch norm, {name}", pattern, f"batch_norm_{name}", 24, elements)


def _packed_product(rows: int, most: float) -> Budget:
    """Its elements are weights. For 32 of them it loads their words, their steps and each row."""
    pattern = f"MultiplyPanelsINS_8BFloat16ELi4ELi{rows}ELb1"
    label = f"Product of {rows} x 4-bit weights"
    return Budget(label, pattern, "quantized_matmul_forward", most, 32 / (2 + rows))


BUDGETS = [
    *(
        _lsq(kernel, convention, backward)
        for backward in (False, True)
        for kernel in ("ByRuns", "ByColumns")
        for convention in ("lsq", "megengine", "torch")
    ),
    Budget("Dropout", "DropINS_8BFloat16E", "dropout", 24),
    Budget("GroupNorm, moments", r"SweepINS_8BFloat16E\w*WorkE0", "group_norm_forward", 24),
    Budget("GroupNorm, result", r"SweepINS_8BFloat16E\w*WorkE1ELb0", "group_norm_forward", 24),
    Budget("GroupNorm, sums", r"SweepINS_8BFloat16E\w*WorkE2ELb0", "group_norm_backward", 24, 4),
    Budget(
        "GroupNorm, gradient", r"SweepINS_8BFloat16E\w*WorkE3ELb0", "group_norm_backward", 24, 4
    ),
    _norm_pass(0, "moments", 8),
    _norm_pass(1, "forward", 8 / 2),
    _norm_pass(2, "gradient_sums", 8 / 3),
    _norm_pass(3, "backward", 8 / 3),
    _product("Convolve", "bfloat16", 128, 2.5),
    _product("SumWeightGradient", "bfloat16", 128, 2.5),
    # The rest keep these kernels from getting worse. PrRoI's elements are those that it reads.
    Budget(
        "GroupNorm + dropout, result", r"SweepINS_8BFloat16E\w*WorkE1ELb1", "group_norm_forward", 25
    ),
    Budget(
        "GroupNorm + dropout, sums",
        r"SweepINS_8BFloat16E\w*WorkE2ELb1",
        "group_norm_backward",
        33,
        4,
    ),
    Budget(
        "GroupNorm + dropout, gradient",
        r"SweepINS_8BFloat16E\w*WorkE3ELb1",
        "group_norm_backward",
        33,
        4,
    ),
    _product("Convolve", "float32", 128, 3.1),
    _product("SumWeightGradient", "float32", 128, 5.2),
    _product("Convolve", "bfloat16", 64, 3.8),
    _product("SumWeightGradient", "bfloat16", 64, 6),
    _product("Convolve", "bfloat16", 32, 6.2),
    _product("SumWeightGradient", "bfloat16", 32, 11),
    Budget("PrRoI forward", "PoolINS_8BFloat16ELb1", "prroi_forward", 4.5),
    Budget("PrRoI backward", "SpreadINS_8BFloat16ELb1", "prroi_backward", 4.5),
    _packed_product(1, 5.3),
    _packed_product(4, 12),
]


@functools.cache
def block_sizes(dtype: str, channels: int) -> dict[str, tuple[int, int]]:
    """For each target, the threads and shared memory that its host code asks for."""
    module, sizes = backends.BACKENDS["cuda"].module, {}

    def note(target: str, *call: Any) -> int:
        sizes[target] = module.largest_block(target, *call)
        return 1

    def every_op(x: jax.Array, weight: jax.Array) -> jax.Array:
        ones, table = jnp.ones(channels), np.zeros((len(x), len(weight)), np.int32)
        x = jax_ops.sparse_conv(jax_ops.lsq(x, 1.0, qmin=-8, qmax=7), weight, table)
        norm = batch_norm_op.Options("auto", None, relu=True, has_residual=False)
        x, _, _ = batch_norm_op.batch_norm(
            x, table[:, 0] == 0, ones, ones, None, None, 1e-5, options=norm
        )
        x = jax_ops.dropout(np.zeros(2, np.uint32), x, 0.1).reshape(1, 64, 64, channels)
        x = jax_ops.group_norm_silu(x, ones, ones)
        pooled = jax_ops.prroi_pool(x, jnp.ones((1, 9, 4)), 7)
        packed = jax_ops.pack_weight(np.ones((channels, 16), np.int8), 1, bits=4)
        return pooled.sum() + jax_ops.quantized_matmul(x[0, 0, :4], packed).sum()

    shapes = (64 * 64, channels), (27, channels, channels)
    step = jax.jit(jax.value_and_grad(every_op, (0, 1)))
    with unittest.mock.patch.object(module, "scratch_bytes", note):
        traced = step.trace(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
        traced.lower(lowering_platforms=("cuda",))
    return sizes


def check(budgets: list[Budget]) -> list[str]:
    """Prints the table, and returns the labels of the kernels that exceed their budgets."""
    binary = pathlib.Path(str(backends.BACKENDS["cuda"].module.__file__))
    registers, names = sass.registers(binary, ARCHITECTURE), {}
    for budget in budgets:
        found = [name for name in registers if re.search(budget.kernel, name)]
        if len(found) != 1:
            raise ValueError(f"{len(found)} kernels for sm_{ARCHITECTURE} match {budget.kernel}")
        names[budget] = found[0]
    code, over = sass.disassemble(binary, ARCHITECTURE, names.values()), []
    row = "{:<40}{:>13}  {:<9}{:>7}{:>11}{:>9}{:>15}{:>7}  {}".format
    headings = "instructions", "for each", "budget", "registers", "threads", "blocks: 100 KB"
    print(row("kernel", *headings, "H100", ""))
    for budget, name in names.items():
        length, units = sass.main_loop(code[name], sass.WIDE_LOAD if budget.elements else sass.MMA)
        cost = length / units / (budget.elements or 1)
        threads, shared_bytes = block_sizes(budget.dtype, budget.channels)[budget.target]
        blocks = [each.blocks(threads, registers[name], shared_bytes) for each in (SMALL, H100)]
        if is_over := cost > budget.most or blocks[0] * threads < LEAST_WARPS * 32:
            over.append(budget.label)
        unit = "element" if budget.elements else "MMA"
        figures = f"{cost:.2f}", unit, budget.most, registers[name], threads, *blocks
        print(row(budget.label, *figures, "OVER" * is_over).rstrip())
    return over


if __name__ == "__main__":
    if "cuda" not in backends.BACKENDS:
        sys.exit("This build has no CUDA kernels. Put nvcc on the PATH.")
    sys.exit(f"Over budget: {'; '.join(over)}" if (over := check(BUDGETS)) else 0)
