import sys

import pytest

import declaim


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Ray runs on Python 3.14")
def test_ray_option_names_required_python_version():
    with pytest.raises(declaim.ClusterError, match=r"requires Python 3\.14"):
        declaim.forward_all(declaim.Predict("question -> answer"), [{"question": "Why?"}], ray=1)
