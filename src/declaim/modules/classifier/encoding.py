"""Encode a call's inputs as a classifier's text, and its outputs as a class.

A class is one combination of labels, one for each output field, encoded as a JSON object.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256

from declaim.core.errors import ConfigurationError
from declaim.core.media import History, Media
from declaim.core.serialization import format_cell, to_json_value
from declaim.modules.knn.similarity import MAX_TEXT_LENGTH
from declaim.signatures.annotations import format_type_name
from declaim.signatures.fields import Field
from declaim.signatures.labels import list_labels

MAX_SHARED_TEXT_FRACTION = 0.25


def find_non_label_output(output_fields: Mapping[str, Field]) -> str | None:
    """Return the name of the first output field that is not a `Literal`, an `Enum` or a `bool`, or None."""
    return next((name for name, field in output_fields.items() if not list_labels(field.annotation)), None)


def require_label_outputs(feature: str, output_fields: Mapping[str, Field]) -> None:
    """Raise a `ConfigurationError` that names `feature` unless there are outputs, and all are labels."""
    requirement = f"{feature} needs a program whose outputs are all labels (Literal, Enum or bool)"
    if not output_fields:
        raise ConfigurationError(f"{requirement}, and this one declares no outputs.")
    if name := find_non_label_output(output_fields):
        hint = " Use Predict instead of ChainOfThought." if name == "reasoning" else ""
        type_name = format_type_name(output_fields[name].annotation)
        raise ConfigurationError(f"{requirement}, and the output {name!r} has the type {type_name}.{hint}")


def find_constant_inputs(rows: Sequence[Mapping[str, object]]) -> dict[str, str]:
    """Return the hash of the value of each input that a classifier must exclude from its text, by name.

    An input with one value in all `rows` carries no information, and a classifier cannot know the effect of another
    value. Inputs with one value in most rows are included too if they are long enough to make all texts look similar.
    """
    hashes: dict[str, str] = {}
    majority_hashes: dict[str, str] = {}
    majority_length = 0
    total_length = 0
    names = dict.fromkeys(name for row in rows for name in row)
    for name in names:
        text_counts = Counter(format_cell(row.get(name)) for row in rows)
        [(common_text, count)] = text_counts.most_common(1)
        if count == len(rows):
            hashes[name] = _hash_value(common_text)
            continue
        total_length += sum(map(len, text_counts.elements()))
        if common_text and count > len(rows) / 2:
            majority_hashes[name] = _hash_value(common_text)
            majority_length += len(common_text) * len(rows)
    has_other_input = len(hashes) + len(majority_hashes) < len(names)
    if has_other_input and majority_length > MAX_SHARED_TEXT_FRACTION * total_length:
        return hashes | majority_hashes
    return hashes


def _hash_value(value: object) -> str:
    return sha256(format_cell(value).encode(errors="surrogatepass")).hexdigest()


def encode_inputs(inputs: Mapping[str, object], constant_inputs: Mapping[str, str]) -> str | None:
    """Return `inputs` as one text, or None if they are blank, longer than `MAX_TEXT_LENGTH`, or contain media.

    Args:
        inputs: The validated inputs of a call.
        constant_inputs: The result of `find_constant_inputs`. These are omitted, and None is returned if one differs.
    """
    if any(map(_contains_media, inputs.values())):
        return None
    if any(_hash_value(inputs.get(name)) != value_hash for name, value_hash in constant_inputs.items()):
        return None
    text = "\n".join(format_cell(value).strip() for name, value in inputs.items() if name not in constant_inputs)
    if not text.strip() or len(text) > MAX_TEXT_LENGTH:
        return None
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be hashed or embedded


def _contains_media(value: object) -> bool:
    if isinstance(value, str):
        return False
    if isinstance(value, Media | History):
        return True
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_contains_media, value))
    if isinstance(value, Mapping):
        return any(map(_contains_media, value.values()))
    return hasattr(type(value), "__pydantic_fields__") and _contains_media(getattr(value, "__dict__", {}))


def _encode_label(label: object) -> str:
    return json.dumps(to_json_value(label), ensure_ascii=False)


class ClassCodec:
    """Convert between output values and classes.

    Args:
        output_fields: The output fields, by name.
    """

    def __init__(self, output_fields: Mapping[str, Field]) -> None:
        self.labels_by_field = {
            name: {_encode_label(label): label for label in list_labels(field.annotation)}
            for name, field in output_fields.items()
        }

    def encode_outputs(self, outputs: Mapping[str, object]) -> str | None:
        """Return the class of `outputs`, or None if a field is missing or its value is not one of its labels."""
        for name, labels in self.labels_by_field.items():
            if name not in outputs or _encode_label(outputs[name]) not in labels:
                return None
        return json.dumps({name: to_json_value(outputs[name]) for name in self.labels_by_field}, ensure_ascii=False)

    def decode_class(self, encoded_class: str) -> dict[str, object] | None:
        """Return the output values of `encoded_class`, or None if it does not match the fields."""
        try:
            data = json.loads(encoded_class)
        except ValueError, RecursionError:
            return None
        if not isinstance(data, dict) or data.keys() != self.labels_by_field.keys():
            return None
        try:
            return {name: labels[_encode_label(data[name])] for name, labels in self.labels_by_field.items()}
        except KeyError:
            return None
