"""Startup with a version of Ray that lacks a private name that the library patches."""

from unittest.mock import Mock

import pytest
from support.cluster_programs import WordMeasurer

import declaim

ray = pytest.importorskip("ray", reason="Ray has no build for Python 3.15")
pytestmark = pytest.mark.xdist_group("ray")


@pytest.mark.parametrize(
    "target",
    [
        "ray._private.worker.print_worker_logs",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR",
        "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "ray._private.node.Node.start_api_server",
    ],
)
def test_missing_private_name_raises_before_ray_starts(monkeypatch, target):
    init = Mock(side_effect=RuntimeError("ray.init was called"))
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.delattr(target)
    with pytest.raises(declaim.ClusterError, match=f"has no {target},"):
        declaim.forward_all(WordMeasurer(), [{"word": "w-x"}], ray=1)
    init.assert_not_called()
