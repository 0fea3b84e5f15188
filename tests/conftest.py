from pathlib import Path

import pytest

from declaim.runtime.settings import reset_settings

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(autouse=True)
def _reset_settings():
    yield
    reset_settings()


@pytest.fixture(autouse=True, scope="session")
def _isolate_server_store(tmp_path_factory):
    """Keep servers, including those of subprocesses, out of the user's state directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DECLAIM_STORE", str(tmp_path_factory.mktemp("store") / "server.sqlite3"))
        yield


@pytest.fixture
def shared():
    """Return the directory of third-party data beside the checkout. It is read in place and never committed."""
    if not SHARED.is_dir():
        pytest.skip("needs third-party data in ../shared")
    return SHARED
