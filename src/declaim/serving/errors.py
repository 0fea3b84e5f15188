"""Exceptions as HTTP error responses. Details that may contain a prompt or a key are logged, never sent."""

import logging
from collections.abc import Mapping, Sequence

from declaim.core import errors
from declaim.serving.run_entry import RunTakenOverError
from declaim.serving.store import StoreError

# The first matching class applies. The messages are fixed, because an exception's own may quote a prompt or a reply.
_ERROR_RESPONSES: dict[type[Exception], tuple[int, str]] = {
    errors.ContextWindowExceededError: (422, "The inputs exceed the model's context window."),
    errors.LMRefusalError: (422, "The model declined to answer."),
    errors.LMRateLimitError: (503, "The model's provider is rate limiting requests."),
    errors.BudgetExceeded: (503, "The budget is exhausted."),
    errors.LMTimeoutError: (504, "The model request timed out."),
    errors.LMError: (502, "The model's provider failed."),
    errors.AdapterParseError: (502, "The model's reply is invalid."),
    StoreError: (503, "The store of runs and conversations is unavailable."),
    RunTakenOverError: (409, "The run expired, or another request has continued it."),
    Exception: (500, "The program failed."),
}


class HttpError(Exception):
    """An error response.

    Args:
        status: The HTTP status code.
        error_type: The `type` member of the error object.
        message: The `message` member of the error object.
        headers: Additional response headers.
        **details: Additional members of the error object.
    """

    def __init__(
        self, status: int, error_type: str, message: str, *, headers: Mapping[str, str] | None = None, **details: object
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.body = {"error": {"type": error_type, "message": message, **details}}


def create_input_error(failures: Sequence[errors.FieldFailure], default_message: str = "") -> HttpError:
    """Create a 422 response that lists `failures`, or has `default_message` if there are none."""
    message = "; ".join(map(str, failures)) or default_message
    return HttpError(422, "InputError", message, fields=[failure._asdict() for failure in failures])


def report_run_failure(error: Exception, reference: str) -> HttpError:
    """Log `error` under the request id `reference`, and return a response that has the id but not the message."""
    is_expected = isinstance(error, errors.DeclaimError)
    logging.getLogger("declaim").error("Run %s failed: %r", reference, error, exc_info=None if is_expected else error)
    matching_class = next(error_class for error_class in _ERROR_RESPONSES if isinstance(error, error_class))
    status, message = _ERROR_RESPONSES[matching_class]
    error_type = type(error).__name__ if is_expected else "InternalError"
    return HttpError(status, error_type, message, retryable=getattr(error, "retryable", False), reference=reference)
