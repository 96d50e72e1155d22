import pytest

from tests.support import registry


def pytest_generate_tests(metafunc):
    """A test that takes `case` runs for the `cases` of every op's entry, and so on."""
    for argument in {"case", "edge", "large", "layout"}.intersection(metafunc.fixturenames):
        parameters = []
        for name in metafunc.config.getoption("op") or registry.NAMES:
            table = getattr(registry.entry(name), f"{argument}s")
            marks = pytest.mark.op(name), pytest.mark.contract(len(table))
            for key, value in table.items():
                parameters.append(pytest.param(value, id=f"{name}-{key}", marks=marks))
        metafunc.parametrize(argument, parameters)


@pytest.fixture(autouse=True)
def _always_quick_compiles(quick_compiles):
    pass
