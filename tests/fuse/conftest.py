import pytest


@pytest.fixture(autouse=True)
def _as_users_write_models(quick_compiles, standard_promotion):
    pass
