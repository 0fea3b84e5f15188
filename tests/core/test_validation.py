import pytest

from declaim import ConfigurationError
from declaim.core.validation import require_int, require_positive


def test_valid_values_are_returned():
    assert require_int("k", 1) == 1
    assert require_int("k", 0, minimum=0) == 0
    assert require_positive("timeout", 0.5) == 0.5


@pytest.mark.parametrize("value", [0, -1, True, 2.0, "2", None])
def test_require_int_error_names_parameter_and_value(value):
    with pytest.raises(ConfigurationError) as caught:
        require_int("k", value)
    assert str(caught.value) == f"k must be an integer >= 1, got {value!r}."


@pytest.mark.parametrize("value", [0, -0.5, True, float("nan"), "2", None])
def test_require_positive_error_names_parameter_and_value(value):
    with pytest.raises(ConfigurationError) as caught:
        require_positive("timeout", value)
    assert str(caught.value) == f"timeout must be a number > 0, got {value!r}."
