"""Runs Python, pytest or one function in a new process."""

import os
import subprocess
import sys

from tests.support.builds import ROOT


def run_python(*args, cwd=ROOT, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "XLA_FLAGS": os.environ["JAX_OPS_USER_XLA_FLAGS"], **environment},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def run_pytest(*args, **environment):
    """Runs tests in a new process. A skip would go unseen there, so it is forbidden as in CI."""
    run_python("-m", "pytest", "-q", *args, JAX_OPS_FORBID_SKIPS="1", **environment)


def run_function(function, *args, default_flags=False, **environment):
    """Calls a function of a test module in a new process, and gives what it prints.

    With `default_flags`, XLA compiles as it does for users, and not as quickly as it can.
    """
    module, name = function.__module__, function.__name__
    program = f"import {module}; {module}.{name}(*{args!r})"
    if not default_flags:
        program = f"import tests.conftest; {program}"
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    return run_python("-c", program, **environment).stdout


def run_as_a_user(code, *args, flags="", optimised=True, **environment):
    """Runs code with JAX's own defaults, but with the tests' shortcuts in tracing and compiling.

    Without `optimised`, LLVM does little, which suits a program that compiles more than it runs.
    """
    environment["XLA_FLAGS"] = f"{os.environ['XLA_FLAGS']} {flags}".strip()
    if not optimised:
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    shortcuts = "from tests.support.quick_jax import speed_up_tracing; speed_up_tracing()"
    return run_python("-c", f"{shortcuts}\n{code}", *args, **environment)
