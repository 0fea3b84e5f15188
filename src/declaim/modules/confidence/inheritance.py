"""Pass measured confidence to a prediction that a user's `forward` builds from its predictors' outputs."""

from declaim.core.example import Prediction, metadata_of
from declaim.core.metadata import FieldMetadata
from declaim.runtime.calls import Call, get_current_call


def record_measured_fields(prediction: Prediction) -> None:
    """Record the value and the metadata of each field of `prediction` on every enclosing call."""
    records = {name: (prediction[name], metadata) for name, metadata in metadata_of(prediction).fields.items()}
    for call in get_current_call().iter_call_stack():
        call.measured_fields = {**(call.measured_fields or {}), **records}


def get_inherited_fields(result: Prediction, call: Call) -> dict[str, FieldMetadata]:
    """Return the metadata of each field of `result` that has the name and the value of a field measured in `call`."""
    values = vars(result)
    return {
        name: metadata
        for name, (value, metadata) in (call.measured_fields or {}).items()
        if name in values and type(values[name]) is type(value) and values[name] == value
    }
