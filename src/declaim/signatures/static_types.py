"""The static types of results, for mypy and pyright. At run time every result is a `Prediction`.

To a type checker, a signature is a dataclass whose arguments are the inputs, and a result is an instance of it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Never, Protocol, TypeAlias, TypeVar, cast, overload

from declaim.core.example import Completions, Prediction

if TYPE_CHECKING:
    from declaim.core.metadata import Metadata
    from declaim.signatures.signature import Signature

    class _HasDefaultMetadata(Protocol):
        @property
        def metadata(self) -> Metadata | _MetadataDescriptor: ...

    class _MetadataDescriptor:
        @overload
        def __get__(self, instance: _HasDefaultMetadata, owner: object) -> Metadata: ...
        @overload
        def __get__(self, instance: object, owner: object) -> Any: ...
        def __get__(self, instance: object, owner: object) -> Any: ...

    class _HasDefaultCompletions(Protocol):
        @property
        def completions(self) -> Completions | _CompletionsDescriptor: ...

    class _CompletionsDescriptor:
        @overload
        def __get__(self, instance: _HasDefaultCompletions, owner: object) -> Completions: ...
        @overload
        def __get__(self, instance: object, owner: object) -> Any: ...
        def __get__(self, instance: object, owner: object) -> Any: ...

    class ResultMembers:
        """The members of a `Prediction` other than its fields.

        Members are assigned, not annotated, so that a field of the same name is not an incompatible override.
        """

        metadata = _MetadataDescriptor()
        completions = _CompletionsDescriptor()
        keys = values = items = get = copy = without = with_inputs = inputs = labels = cast(Any, None)

        @property
        def _read_only_reasoning(self) -> str: ...

        # Read-only, so that `NoReasoning` can distinguish it from a field that the signature declares.
        reasoning = _read_only_reasoning

        def get_lm_usage(self) -> dict[str, dict[str, int]]: ...
        def toDict(self) -> dict[str, Any]: ...  # noqa: N802
        def __getitem__(self, name: str) -> Any: ...
        def __setitem__(self, name: str, value: object) -> None: ...
        def __contains__(self, name: object) -> bool: ...
        def __iter__(self) -> Iterator[str]: ...
        def __len__(self) -> int: ...
        def __float__(self) -> float: ...

    class DynamicPrediction(Signature, Prediction):
        """The result of a signature that is only known at run time: any inputs, and every field is `Any`."""

        reasoning: Any

        def __init__(self, **inputs: object) -> None: ...

else:
    DynamicPrediction = Prediction

type DynamicSignature = str | Mapping[str, object] | Callable[[str], type[DynamicPrediction]]
"""A signature whose fields are not statically known. The callable matches `type[Signature]`, but no subclass."""


class DeclaresReasoning(Protocol):
    """Named in the error for `.reasoning` on a `Predict` result: declare the field, or use `ChainOfThought`."""

    reasoning: str


class _ReasoningDescriptor:
    def __get__(self, instance: NoReasoning[DeclaresReasoning], owner: object) -> Never:
        raise AttributeError


class NoReasoning[T](Prediction):
    """Never instantiated. In a union it preserves each field's type, and makes an undeclared `reasoning` an error."""

    reasoning = _ReasoningDescriptor()

    if TYPE_CHECKING:
        metadata: Never
        completions: Never
        keys: Never
        values: Never
        items: Never
        get: Never
        copy: Never
        without: Never
        with_inputs: Never
        inputs: Never
        labels: Never

        def __getattr__(self, name: str) -> Never: ...


# Not `type` statements: `get_args` must find the signature in a `forward` return annotation at run time.
S = TypeVar("S", bound="Signature", covariant=True)

Predicted: TypeAlias = S | NoReasoning[S]  # noqa: UP040
"""The result type of `Predict(QA)`: `Predicted[QA]`."""

Reasoned: TypeAlias = Annotated[S, "reasoned"]  # noqa: UP040
"""The result type of `ChainOfThought(QA)`: `Reasoned[QA]`, which also has `.reasoning`."""
