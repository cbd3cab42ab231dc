import pytest


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """One folder, so that commands in any process share trained models and compiled programs."""
    return tmp_path_factory.mktemp("home")
