import pytest

import tasnir_a2d2 as ta


@pytest.fixture(scope="session")
def data(mirror_folder):
    return mirror_folder


@pytest.fixture(scope="session")
def clean(data, contents):
    return contents(ta.open(data))
