"""Remembers what each op's files held when all its combinations last passed.

`python -m tests.support.fingerprints [OP ...]` runs them for each op whose files have changed
since, and writes its new fingerprint if they pass.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys

from tests.support import registry
from tests.support.builds import ROOT

RECORD = ROOT / "tests" / "fingerprints.json"
SOURCE_SUFFIXES = {".py", ".h", ".cc", ".cu", ".cuh"}
# Beside the contract, these take a sample of an op's tests. The other suites always run whole.
SAMPLING_SUITES = [
    "tests/cuda/test_ops_in_the_emulator.py",
    "tests/cuda/test_gpu_compiler.py",
    "tests/cuda/test_launch_plans.py",
    "tests/call_layer/test_instruction_sets.py",
    "tests/call_layer/test_partitioner.py",
]


def files_of(name):
    """An op's entry, and the source files that the entry names."""
    found = {ROOT / "tests" / "support" / "ops" / f"{name}.py"}
    for source in registry.entry(name).sources:
        path = ROOT / source
        inside = path.rglob("*") if path.is_dir() else [path]
        found.update(file for file in inside if file.suffix in SOURCE_SUFFIXES)
    return found


def fingerprint(name):
    digest = hashlib.sha256()
    for path in sorted(file.relative_to(ROOT).as_posix() for file in files_of(name)):
        digest.update(path.encode() + hashlib.sha256((ROOT / path).read_bytes()).digest())
    return digest.hexdigest()[:16]


def changed():
    recorded = json.loads(RECORD.read_text())
    return [name for name in registry.NAMES if recorded.get(name) != fingerprint(name)]


def every_combination_passes(name):
    """A skipped test has not passed, and nothing in the environment may choose fewer."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal"]
    command += [*SAMPLING_SUITES, *registry.pytest_arguments([name])]
    variables = {"JAX_OPS_EXHAUSTIVE": name, "JAX_OPS_FORBID_SKIPS": "1", "PYTEST_ADDOPTS": ""}
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode == 0


def renew(names):
    """One op at a time, so that a failure or an interruption loses no other op's run."""
    failed = []
    for name in names:
        print(f"Running every combination of {name}.", flush=True)
        tested = fingerprint(name)  # Now, since a file may be edited during the run.
        if not every_combination_passes(name):
            failed.append(name)
            continue
        recorded = json.loads(RECORD.read_text()) | {name: tested}
        kept = {op: recorded[op] for op in registry.NAMES if op in recorded}
        RECORD.write_text(json.dumps(kept, indent=2) + "\n")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="these, whether they have changed or not")
    names = parser.parse_args().ops or changed()
    if failed := renew(names):
        sys.exit(f"Tests failed, so the fingerprints of {', '.join(failed)} stay as they were.")
    print(f"Wrote the fingerprints of {', '.join(names)}." if names else "No op has changed.")


if __name__ == "__main__":
    main()
