import pytest

from tests.support.dockerfiles import listing_of_image


@pytest.fixture(scope="session")
def base_files(base, session_dir):
    return listing_of_image(base, session_dir)
