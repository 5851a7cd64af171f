import pytest


@pytest.fixture(autouse=True)
def own_namespaces(request):
    """These tests kill and suspend processes."""
    if "fat" in request.fixturenames:
        request.getfixturevalue("sandbox")
