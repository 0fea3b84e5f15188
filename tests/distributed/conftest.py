"""One real local cluster with two workers, started by the library with its default options."""

import psutil
import pytest
from support.cluster_programs import ConcurrencyBarrier, make_measuring_lm

import declaim


@pytest.fixture(scope="package", autouse=True)
def cluster():
    """Start the cluster and yield its processes."""
    ray = pytest.importorskip("ray", reason="Ray has no build for Python 3.15")
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        try:
            with pytest.MonkeyPatch.context() as uv:  # as if under `uv run`
                uv.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run"])
                uv.setattr("ray._private.runtime_env.uv_runtime_env_hook.hook", lambda _: {"env_vars": {"UV": "1"}})
                declaim.forward_all(ConcurrencyBarrier(), [{"party_count": 1}] * 2, ray=2)
            yield set(psutil.Process().children(recursive=True)) - before
        finally:
            ray.shutdown()


@pytest.fixture(autouse=True)
def _configure_lm():
    declaim.configure(lm=make_measuring_lm())
