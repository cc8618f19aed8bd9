import pytest

from bench.harness.release import NoHistoryError, Release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return Release(tmp_path_factory.mktemp("release"))
    except NoHistoryError as error:
        pytest.skip(str(error))
