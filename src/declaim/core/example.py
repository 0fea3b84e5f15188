"""`Example` (a data row) and `Prediction` (the result of a call).

Fields are stored in the instance dictionary, which takes precedence over methods, so a field named `items` or
`metadata` shadows the member of that name. Library code therefore uses `vars(example)` and this module's functions.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from declaim.core.errors import InputError
from declaim.core.metadata import Metadata
from declaim.core.usage import Usage


class Example:
    """A row of named fields, accessible as attributes or as a mapping. `with_inputs` marks a program's inputs.

    Args:
        base: An example or a mapping whose fields are copied.
        **fields: Additional fields. They override those of `base`.
    """

    __slots__ = ("__dict__", "_input_keys")
    _input_keys: frozenset[str] | None

    def __init__(self, base: Example | Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        if base is None and isinstance(fields.get("base"), Example | Mapping):
            base = fields.pop("base")  # any other value is an ordinary field named `base`
        self.__dict__ = fields if base is None else {**get_row_fields(base), **fields}
        self._input_keys = base._input_keys if isinstance(base, Example) else None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no field {name!r}. It has: {', '.join(vars(self))}.")

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: object) -> None: ...

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: object) -> None:
        vars(self)[name] = value

    def __delitem__(self, name: str) -> None:
        del vars(self)[name]

    def __contains__(self, name: object) -> bool:
        return name in vars(self)

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Example) and vars(self) == vars(other)

    def __hash__(self) -> int:
        # Equal examples must have equal hashes, and values such as lists and models are unhashable.
        return hash(frozenset((name, value if isinstance(value, str) else None) for name, value in vars(self).items()))

    def __repr__(self) -> str:
        text = f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        if self._input_keys is None:
            return text
        return f"{text}.with_inputs({', '.join(map(repr, sorted(self._input_keys)))})"

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        copied.__dict__ = dict(vars(self))
        copied._input_keys = self._input_keys
        return copied

    def keys(self) -> list[str]:
        """Return the field names."""
        return list(vars(self))

    def values(self) -> list[Any]:
        """Return the field values."""
        return list(vars(self).values())

    def items(self) -> list[tuple[str, Any]]:
        """Return the (name, value) pairs of the fields."""
        return list(vars(self).items())

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value of a field.

        Args:
            name: The field name.
            default: The value to return if the field does not exist.
        """
        return vars(self).get(name, default)

    def copy(self, /, **changes: object) -> Self:
        """Return a shallow copy.

        Args:
            **changes: The fields to add or replace in the copy.
        """
        copied = self.__copy__()
        vars(copied).update(changes)
        return copied

    def without(self, *names: str) -> Self:
        """Return a shallow copy without some fields.

        Args:
            *names: The names of the fields to remove.
        """
        copied = self.__copy__()
        for name in names:
            del copied[name]
        return copied

    def with_inputs(self, *names: str) -> Self:
        """Return a shallow copy with its input fields marked.

        Args:
            *names: The names of the input fields. All other fields are labels.
        """
        copied = self.__copy__()
        copied._input_keys = frozenset(names)
        return copied

    def inputs(self) -> Example:
        """Return the input fields. Raises `InputError` if `with_inputs` was not called."""
        input_keys = require_input_keys(self)
        fields = {name: value for name, value in vars(self).items() if name in input_keys}
        return Example.with_inputs(Example(fields), *input_keys)

    def labels(self) -> Example:
        """Return the fields that are not inputs. Raises `InputError` if `with_inputs` was not called."""
        input_keys = require_input_keys(self)
        return Example({name: value for name, value in vars(self).items() if name not in input_keys})

    def toDict(self) -> dict[str, Any]:  # noqa: N802 - DSPy's name
        """Return the fields as a dict, converting nested examples and pydantic models to dicts."""
        return {name: _to_builtin_containers(value) for name, value in vars(self).items()}


def get_input_keys(example: Example) -> frozenset[str] | None:
    """Return the names of the input fields of `example`, or None if they were never marked."""
    return example._input_keys


def set_input_keys(example: Example, input_keys: frozenset[str] | None) -> None:
    """Mark `input_keys` as the input fields of `example`, without copying it."""
    example._input_keys = input_keys


def require_input_keys(example: Example) -> frozenset[str]:
    """Return the names of the input fields of `example`. Raises `InputError` if they were never marked."""
    if example._input_keys is None:
        raise InputError("This example has no inputs marked. Call .with_inputs('name', ...) on it first.")
    return example._input_keys


def _to_builtin_containers(value: Any) -> Any:
    if isinstance(value, Example):
        return Example.toDict(value)
    if isinstance(value, list):
        return [_to_builtin_containers(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_builtin_containers(item) for key, item in value.items()}
    return value.model_dump() if hasattr(type(value), "model_dump") else value


def get_row_fields(row: Example | Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the fields of `row` as a mapping, without copying them."""
    return vars(row) if isinstance(row, Example) else row


class Completions(Sequence["Prediction"]):
    """All completions of a call. `completions[0]` is a prediction; `completions.answer` lists one field of each."""

    def __init__(self, rows: Iterable[Example | Mapping[str, Any]] | Mapping[str, Sequence[Any]]) -> None:
        """Create the sequence.

        Args:
            rows: One row for each completion, or a mapping from each field name to a sequence of its values.
        """
        if isinstance(rows, Mapping):
            rows = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
        self._predictions = [row if isinstance(row, Prediction) else Prediction(row) for row in rows]

    def __len__(self) -> int:
        return len(self._predictions)

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return [prediction[key] for prediction in self._predictions]
        return self._predictions[key]

    def __getattribute__(self, name: str) -> Any:
        # Not __getattr__: fields named `count` and `index` must shadow the `Sequence` methods.
        if not name.startswith("_") and self._predictions and name in self._predictions[0]:
            return self[name]
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"Completions({self._predictions!r})"


class ShadowableProperty[T]:
    """A read-only property that a field of the same name shadows, because it is a non-data descriptor."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self.getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return self.getter(instance)


def _make_score_operator[T](
    operation: Callable[[float, float], T], *, reflected: bool = False
) -> Callable[[Prediction, object], T]:
    def apply_operator(self: Prediction, other: object) -> T:
        if not isinstance(other, int | float | Prediction):
            return NotImplemented  # type: ignore[no-any-return]
        if reflected:
            return operation(float(other), float(self))
        return operation(float(self), float(other))

    return apply_operator


class Prediction(Example):
    """The result of a call. If it has a `score` field, it supports arithmetic and ordering on that value.

    Args:
        base: An example or a mapping whose fields are copied.
        **fields: Additional fields. They override those of `base`.
    """

    __slots__ = ("_completions", "_metadata")
    _completions: Sequence[Prediction]
    _metadata: Metadata | None

    def __init__(self, base: Example | Mapping[str, Any] | None = None, /, **fields: Any) -> None:
        super().__init__(base, **fields)
        self._metadata = None
        self._completions = ()

    @classmethod
    def from_completions(cls, rows: Iterable[Example | Mapping[str, Any]] | Mapping[str, Sequence[Any]]) -> Self:
        """Create a prediction from the first of `rows`, with all of them as its `completions`.

        Args:
            rows: One row for each completion, or a mapping from each field name to a sequence of its values.
        """
        completions = [cls(row) for row in Completions(rows)]
        if not completions:
            raise InputError("from_completions requires at least one completion.")
        first = cls(completions[0])
        first._completions = completions
        return first

    def __copy__(self) -> Self:
        copied = super().__copy__()
        copied._metadata = self._metadata
        copied._completions = self._completions
        return copied

    @ShadowableProperty
    def metadata(self) -> Metadata:
        """The raw reply, usage, repairs and checks. With a field of this name, use `metadata_of(prediction)`."""
        return metadata_of(self)

    @ShadowableProperty
    def completions(self) -> Completions:
        """All `n` completions, of which this prediction is the first."""
        return Completions(self._completions or [self])

    def get_lm_usage(self) -> dict[str, dict[str, int]]:
        """Return the token counts, by model, of every request made during the call that produced this prediction."""
        return get_token_counts(metadata_of(self).usage_by_model)

    def __float__(self) -> float:
        if "score" not in self:
            raise InputError("Only a Prediction with a `score` field can be used as a number.")
        return float(self["score"])

    __add__ = __radd__ = _make_score_operator(operator.add)
    __mul__ = __rmul__ = _make_score_operator(operator.mul)
    __sub__ = _make_score_operator(operator.sub)
    __rsub__ = _make_score_operator(operator.sub, reflected=True)
    __truediv__ = _make_score_operator(operator.truediv)
    __rtruediv__ = _make_score_operator(operator.truediv, reflected=True)
    __lt__ = _make_score_operator(operator.lt)
    __le__ = _make_score_operator(operator.le)
    __gt__ = _make_score_operator(operator.gt)
    __ge__ = _make_score_operator(operator.ge)


def get_token_counts(usage_by_model: Mapping[str, Usage]) -> dict[str, dict[str, int]]:
    """Convert `usage_by_model` to the format of DSPy's `get_lm_usage`."""
    return {
        model: {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}
        for model, usage in usage_by_model.items()
    }


def make_prediction(fields: dict[str, Any], metadata: Metadata, completions: Sequence[Prediction] = ()) -> Prediction:
    """Create a prediction that uses `fields` as its instance dictionary, without copying it."""
    prediction = object.__new__(Prediction)
    prediction.__dict__ = fields
    prediction._input_keys = None
    prediction._metadata = metadata
    prediction._completions = completions
    return prediction


def metadata_of(prediction: Prediction) -> Metadata:
    """Return the metadata of a prediction, even if it has a field named `metadata`.

    Args:
        prediction: The result of a module call.
    """
    return prediction._metadata or Metadata()


def get_stored_metadata(prediction: Prediction) -> Metadata | None:
    """Return the metadata of `prediction`, or None if none was attached."""
    return prediction._metadata


def set_metadata(prediction: Prediction, metadata: Metadata) -> None:
    """Attach `metadata` to `prediction`."""
    prediction._metadata = metadata


def get_stored_completions(prediction: Prediction) -> Sequence[Prediction]:
    """Return the completions attached to `prediction`. The result is empty for a call with a single completion."""
    return prediction._completions
