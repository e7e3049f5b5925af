import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from model_core.inference.bundle import BUNDLED_MODEL_DIRECTORY
from model_core.inference.runtime import Model
from tests import studies
from tests.generated_bundle import BUNDLE_NAME, write_test_bundle
from tests.processes import Service

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Also run the slow variants of the tests.")


@pytest.fixture(scope="session")
def full_run(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session", autouse=True)
def session_settings(tmp_path_factory):
    """Clear the developer's `MCIF_*` variables, and make the generated bundle the default model."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("MCIF_") or "_TEST_" in name
    }
    bundle_directory = write_test_bundle(tmp_path_factory.mktemp("models"))
    environment |= {"MCIF_MODELS_DIR": str(bundle_directory.parent), "MCIF_DEFAULT_MODEL": BUNDLE_NAME}
    with mock.patch.dict(os.environ, environment, clear=True):
        yield


@pytest.fixture(autouse=True)
def isolated_settings(tmp_path):
    """Use a temporary data directory, and restore the environment afterwards."""
    with mock.patch.dict(os.environ, MCIF_DATA_DIR=str(tmp_path / "own-data")):
        yield


@pytest.fixture
def shipped_model_settings(isolated_settings):
    """Make the shipped weights the default model, as they are for users."""
    del os.environ["MCIF_MODELS_DIR"], os.environ["MCIF_DEFAULT_MODEL"]


@pytest.fixture(scope="session")
def real_data():
    """The directory of public images that docs/development.md lists."""
    if "MCIF_TEST_DATA" not in os.environ:
        pytest.skip("MCIF_TEST_DATA is not set to the directory of real images")
    return Path(os.environ["MCIF_TEST_DATA"])


@pytest.fixture(scope="session")
def model():
    """The shipped weights."""
    return Model(BUNDLED_MODEL_DIRECTORY)


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A shared service without an API key. Tests that stop its processes or change its settings start their own."""
    with Service(tmp_path_factory.mktemp("service") / "data", api_key=None, quiet_seconds=1) as running_service:
        yield running_service


@pytest.fixture(scope="session")
def phantom_zip():
    return studies.build_zip(studies.make_chest_study())


@pytest.fixture(scope="session")
def small_zip():
    return studies.build_zip(studies.make_slab_study())


@pytest.fixture(scope="session")
def phantom_job(service, phantom_zip):
    return service.analyse(phantom_zip)


def pytest_make_parametrize_id(val, argname):
    """Use the argument name as the test ID of a bytes value.

    A zip contains timestamps, and pytest-xdist requires every worker to collect the same IDs.
    """
    return argname if isinstance(val, bytes) else None
