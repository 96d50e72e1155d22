"""Runs an example, and reads what it prints."""

import os
import re

import numpy as np

from tests.support.processes import run_python


def run_example(folder, name, *arguments, flags="", **environment):
    """Its picture, and the files beside it, go to a new folder inside `folder`."""
    picture = folder / "new" / "picture.png"
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    result = run_python("-m", f"examples.{name}", "--out", picture, *arguments, **environment)
    assert picture.read_bytes().startswith(b"\x89PNG") and "Warning" not in result.stderr
    return result.stdout


def numbers(pattern, text):
    """It must match, since every comparison holds for all of no numbers."""
    found = re.findall(pattern, text, re.M)
    assert found, text
    return np.float64(found)
