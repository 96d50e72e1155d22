"""Runs an example, and reads what it prints."""

import re

import numpy as np

from tests.support.processes import run_as_a_user


def run_example(folder, name, *arguments, **options):
    """Its picture, and the files beside it, go to a new folder inside `folder`."""
    picture = folder / "new" / "picture.png"
    code = f"import runpy; runpy.run_module('examples.{name}', run_name='__main__', alter_sys=True)"
    result = run_as_a_user(code, "--out", picture, *arguments, **options)
    assert picture.read_bytes().startswith(b"\x89PNG") and "Warning" not in result.stderr
    return result.stdout


def numbers(pattern, text):
    """It must match, since every comparison holds for all of no numbers."""
    found = re.findall(pattern, text, re.M)
    assert found, text
    return np.float64(found)
