import pytest

from tests.submission.fixture import make_results


@pytest.fixture(scope="session")
def fixture_results(tmp_path_factory):
    return make_results(tmp_path_factory.mktemp("fixture-runs"))
