"""The exception hierarchy. Every exception has a category (`kind`) and a `retryable` flag."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from declaim.core.usage import Usage

type ErrorKind = Literal["bad_request", "temporary", "bad_response", "internal"]


class DeclaimError(Exception):
    """Base class of every exception that the library raises."""

    kind: ClassVar[ErrorKind] = "internal"
    retryable: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        # Subclasses take keyword arguments, which the default pickling would lose.
        return type(self).__new__, (type(self), *self.args), vars(self)


class SignatureError(DeclaimError, TypeError, ValueError):
    """A signature or tool declaration is invalid."""

    kind = "bad_request"


class InputError(DeclaimError, TypeError, ValueError):
    """An input or demo is missing, unknown or of the wrong type. No request was sent.

    Args:
        message: The error message.
        failures: One entry for each invalid input.
    """

    kind = "bad_request"

    def __init__(self, message: str, *, failures: Sequence[FieldFailure] = ()) -> None:
        super().__init__(message)
        self.failures = tuple(failures)


class ConfigurationError(DeclaimError, ValueError):
    """A setting or argument is invalid."""

    kind = "bad_request"


class MissingExtraError(ConfigurationError, ImportError):
    """A feature requires an optional dependency that is not installed."""


class LMNotConfiguredError(ConfigurationError):
    """A predictor was called with no LM configured."""


class DataError(DeclaimError, ValueError):
    """A dataset, saved state, trace or program file is invalid."""

    kind = "bad_request"


class LMError(DeclaimError):
    """The provider did not return a usable reply.

    Args:
        message: The error message.
        model: The name of the model.
        status: The HTTP status code, if a response was received.
        retry_after: The delay in seconds that the provider requested before a retry.
        usage: The usage that the provider reported for the failed request.
    """

    kind: ClassVar[ErrorKind] = "bad_response"

    def __init__(
        self,
        message: str,
        *,
        model: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        self.model = model
        self.status = status
        self.retry_after = retry_after
        self.usage = usage


class LMAuthError(LMError):
    """The API key is missing, or the provider rejected it."""

    kind = "bad_request"


class LMBillingError(LMError):
    """The account's credit or quota is exhausted."""

    kind = "bad_request"


class LMInvalidRequestError(LMError):
    """The provider rejected the request as invalid. A retry cannot succeed."""

    kind = "bad_request"


class LMUnsupportedModelError(LMInvalidRequestError):
    """The provider has no such model."""


class LMUnsupportedFeatureError(LMInvalidRequestError):
    """The model does not support a feature that the request requires, such as audio input."""


class ContextWindowExceededError(LMInvalidRequestError):
    """The prompt exceeds the model's context window."""


class LMRefusalError(LMError):
    """The model or its safety filter declined to answer."""


class LMRateLimitError(LMError):
    """The provider's rate limit was exceeded."""

    kind = "temporary"
    retryable = True


class LMTimeoutError(LMError):
    """No complete reply was received within the timeout."""

    kind = "temporary"
    retryable = True


class LMServerError(LMError):
    """The provider returned a server error."""

    kind = "temporary"
    retryable = True


class LMTransportError(LMError):
    """The connection failed, or closed before the reply was complete."""

    kind = "temporary"
    retryable = True


class FieldFailure(NamedTuple):
    """The validation failure of one value.

    Args:
        field: The name of the top-level field.
        path: The path of the invalid value, starting with the field name: `order.lines[0].qty`.
        reason: The description of the failure.
    """

    field: str
    path: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class AdapterParseError(DeclaimError):
    """The reply does not contain a valid value for each output field. `usage` is the usage of the failed call.

    Args:
        message: The error message.
        failures: One entry for each invalid or missing value.
        raw: The text of the reply.
    """

    kind = "bad_response"
    retryable = True

    def __init__(self, message: str, *, failures: Sequence[FieldFailure] = (), raw: str = "") -> None:
        super().__init__(message)
        self.failures = tuple(failures)
        self.raw = raw
        self.usage = Usage()

    @property
    def fields(self) -> list[str]:
        """The names of the output fields that failed."""
        return list(dict.fromkeys(failure.field for failure in self.failures))


class TruncatedReplyError(AdapterParseError):
    """The reply was truncated at the token limit."""


class AssertFailedError(AdapterParseError):
    """A value has the declared type but failed one of its field's `asserts`."""


class ConversionError(AdapterParseError):
    """The function given to `and_then` rejected a value."""

    retryable = False


class BudgetExceeded(DeclaimError):
    """An active `Budget` has reached one of its limits."""

    kind = "bad_request"


class ReplayError(DeclaimError):
    """A replayed program made a call that is not in the recording."""

    kind = "bad_request"


def is_fatal(error: BaseException) -> bool:
    """Return whether `error` would recur for every other row or attempt, so that the caller must abort."""
    return isinstance(
        error,
        ConfigurationError | LMAuthError | LMBillingError | LMUnsupportedModelError | BudgetExceeded | ReplayError,
    )
