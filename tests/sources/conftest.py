import pytest

from tests.support.checkouts import FILES, Checkout


@pytest.fixture
def checkout(fat):
    return Checkout(fat, FILES).use()
