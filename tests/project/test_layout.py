"""What import-linter cannot say about the direction of imports."""

import ast
import graphlib
import re

from tests.support.builds import ROOT


def imports_in(folder):
    """By module, the names that it imports when it runs, also inside its functions."""
    found = {}
    for path in ROOT.glob(f"{folder}/**/*.py"):
        running = re.sub(r"if TYPE_CHECKING:\n.*\n", "", path.read_text())
        named = set()
        for node in ast.walk(ast.parse(running)):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        found[".".join(path.relative_to(ROOT).with_suffix("").parts)] = named
    return found


def importers_of(pattern, folder):
    imports = imports_in(folder).items()
    return {module for module, named in imports if any(re.match(pattern, name) for name in named)}


def test_no_modules_import_each_other():
    """A package's own file only gathers names, so it is left out."""
    imports = imports_in("jax_ops")
    own = {module: named & imports.keys() for module, named in imports.items()}
    assert "jax_ops._core.checks" in own["jax_ops._self_check"]
    graphlib.TopologicalSorter(own).prepare()


def test_one_module_imports_what_jax_keeps_private():
    assert importers_of(r"jax(lib)?\.(\w+\.)*_[a-z]", "jax_ops") == {"jax_ops._core.unpromised"}


def test_nothing_imports_a_test_file():
    assert importers_of(r"tests\.support\.", "tests")
    assert importers_of(r"tests\.(\w+\.)*test_", "tests") == set()
