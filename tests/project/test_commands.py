"""The commands and the code that the docs give."""

import re

import numpy as np
import pytest

from jax_ops import _self_check
from tests.support.builds import ROOT
from tests.support.processes import run_as_a_user, run_python


def test_the_self_check_passes_from_any_folder(tmp_path):
    output = run_python("-m", "jax_ops", cwd=tmp_path).stdout
    passed = re.findall(r"^(\w+) +cpu +native, \w+ .* ok$", output, re.M)
    assert passed == [trial.name for trial in _self_check.trials()] and "lsq" in passed


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_self_check_fails_on_a_mismatch(factor, monkeypatch, capsys):
    def op(x, implementation="auto"):
        return x * factor if implementation == "auto" else x

    trial = _self_check.Trial("faulty", op, [np.ones(3, np.float32)])
    monkeypatch.setattr(_self_check, "trials", lambda: [trial])
    assert _self_check.main() == 1
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_docs_run_and_link(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    if code := re.findall(r"```python\n(.*?)```", text, re.S):
        run_as_a_user("\n".join(code), optimised=False)
