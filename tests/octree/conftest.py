import pytest

from tests.support.outside import peer


@pytest.fixture
def ocnn():
    return peer("ocnn")


@pytest.fixture
def torch(ocnn):
    module = peer("torch")
    module.manual_seed(0)
    module.set_num_threads(1)
    return module
