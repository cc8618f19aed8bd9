import pytest

from bench.harness.release import NoHistoryError, unpack


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return unpack(tmp_path_factory.mktemp("release") / "source")
    except NoHistoryError as error:
        pytest.skip(str(error))
