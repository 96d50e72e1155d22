"""A pytest plug-in: with JAX_OPS_FORBID_SKIPS set, a skip fails unless its reason is listed here.

So a tool, a library or a download that CI lacks cannot pass unseen.
"""

import os

import pytest

NO_EXTERNAL_DATA = "JAX_OPS_DATA names no folder"
NO_OTHER_INSTRUCTION_SET = "the CPU has no other instruction set"
# These tests do not apply, whatever is installed.
PLAIN_JAX = "it is plain JAX"
UNDER_A_SANITIZER = "the sanitizer reserves terabytes"
ONLY_SHARDY = "this JAX has only Shardy"
HAS_A_DRIVER = "the machine has a CUDA driver"
ALLOWED = {
    NO_EXTERNAL_DATA,
    NO_OTHER_INSTRUCTION_SET,
    PLAIN_JAX,
    UNDER_A_SANITIZER,
    ONLY_SHARDY,
    HAS_A_DRIVER,
}


def judged(report):
    if not report.skipped or not os.environ.get("JAX_OPS_FORBID_SKIPS"):
        return report
    if hasattr(report, "wasxfail"):
        reason = f"expected to fail: {report.wasxfail}"
        del report.wasxfail  # With it, pytest would not count the failure.
    else:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    if reason not in ALLOWED:
        report.outcome = "failed"
        report.longrepr = f"JAX_OPS_FORBID_SKIPS is set, and this was skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    """For a whole file that is skipped, as by `importorskip`."""
    return judged((yield))
