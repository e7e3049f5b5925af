import pytest


@pytest.fixture(autouse=True)
def use_shipped_model(shipped_model_settings):
    """These tests are about the shipped weights."""
