"""Reads kernels out of a CUDA binary with NVIDIA's disassembler, and measures their main loops."""

import dataclasses
import importlib.metadata
import os
import pathlib
import re
import subprocess
from collections.abc import Collection, Sequence

WIDE_LOAD = r"LDG\S*\.128"
MMA = r"HMMA"
# What a loop is there to do. A way through it that leaves one of these out is not its usual one.
_WORK = re.compile(rf"{WIDE_LOAD}|STG\S*\.128|{MMA}|LDGSTS|FADD")


@dataclasses.dataclass(frozen=True)
class Instruction:
    operation: str
    jumps_to: int | None  # The number of an instruction.
    may_go_on: bool  # Whether the next instruction can follow it.


def _run(*arguments: object) -> str:
    package = importlib.metadata.distribution("nvidia-cuda-cuobjdump")
    program = next(file.locate() for file in package.files or () if file.name == "cuobjdump")
    # It looks for nvdisasm on the path, and the two packages share a folder.
    environment = os.environ | {"PATH": str(pathlib.Path(program).parent)}
    command = [str(program), *map(str, arguments)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def registers(binary: pathlib.Path, architecture: int) -> dict[str, int]:
    """Of a thread of each kernel, by its mangled name."""
    text = _run("--dump-resource-usage", f"--gpu-architecture=sm_{architecture}", binary)
    return {name: int(count) for name, count in re.findall(r"Function (\S+):\s+REG:(\d+)", text)}


def disassemble(
    binary: pathlib.Path, architecture: int, names: Collection[str]
) -> dict[str, list[Instruction]]:
    chosen = f"--gpu-architecture=sm_{architecture}", f"--function={','.join(names)}"
    listings = _run("--dump-sass", *chosen, binary).split("Function : ")[1:]
    return {listing.split()[0]: parse(listing) for listing in listings}


def parse(listing: str) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+)([^;]*);", listing)
    numbers = {int(address, 16): number for number, (address, *_) in enumerate(lines)}
    instructions = []
    for _, condition, operation, operands in lines:
        kind = operation.split(".")[0]
        jumps_to = numbers[int(operands.split()[-1], 16)] if kind == "BRA" else None
        # A branch may have its condition among its operands too.
        leaves = kind in ("BRA", "EXIT", "RET") and not condition and "," not in operands
        instructions.append(Instruction(operation, jumps_to, may_go_on=not leaves))
    return instructions


def _usual_trip(code: Sequence[Instruction], first: int, last: int) -> list[str]:
    """The shortest way through a loop that does all its work, so one that takes no slow path."""
    # For each instruction, the best way to it: the work done, and the numbers that it passes.
    ways: dict[int, tuple[int, list[int]]] = {first: (0, [])}
    for number in range(first, last):
        if number not in ways:
            continue
        instruction, (work, passed) = code[number], ways.pop(number)
        work, passed = work + bool(_WORK.match(instruction.operation)), [*passed, number]
        for following in (instruction.jumps_to, number + 1 if instruction.may_go_on else None):
            if following is None or following <= number:
                continue
            rival = ways.get(following)
            if rival is None or (work, -len(passed)) > (rival[0], -len(rival[1])):
                ways[following] = work, passed
    return [code[number].operation for number in (*ways[last][1], last)] if last in ways else []


def main_loop(code: Sequence[Instruction], unit: str) -> tuple[int, int]:
    """The instructions of one trip through the main loop, and how many of them match `unit`.

    That is the loop with the most of those, among the loops that have no such loop inside them.
    """
    trips = {}
    for last, instruction in enumerate(code):
        if instruction.jumps_to is not None and instruction.jumps_to < last:
            trip = _usual_trip(code, instruction.jumps_to, last)
            if units := sum(bool(re.match(unit, operation)) for operation in trip):
                trips[instruction.jumps_to, last] = len(trip), units
    innermost = [
        counts
        for (first, last), counts in trips.items()
        if sum(first <= start and end <= last for start, end in trips) == 1
    ]
    if not innermost:
        raise ValueError(f"no loop of the kernel has an instruction like {unit}")
    return max(innermost, key=lambda counts: (counts[1], -counts[0]))
