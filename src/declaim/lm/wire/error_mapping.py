"""Map provider errors to `LMError` subclasses, using the HTTP status, the error code and the message."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from pydantic_core import from_json, to_json

from declaim.core.errors import (
    ContextWindowExceededError,
    LMAuthError,
    LMBillingError,
    LMError,
    LMInvalidRequestError,
    LMRateLimitError,
    LMRefusalError,
    LMServerError,
    LMTimeoutError,
    LMUnsupportedFeatureError,
    LMUnsupportedModelError,
)
from declaim.core.usage import Usage

# Patterns are matched against the lower-cased JSON of the error object, and compiled on first use.
_BILLING_PATTERN = (
    r'"(insufficient_quota|credit_balance_exhausted|billing_hard_limit_reached|billing_error|billing_not_active'
    r'|(organization|project)_(spend|usage)_limit_exceeded|enforced_spend_limit_reached)"'
    r'|credit balance is too low|api usage limits|prepayment credits|"quotaid":"[^"]{0,200}perday'
)
_CONTEXT_OVERFLOW_PATTERN = (
    r"context_length_exceeded|exceed_context_size_error|prompt is too long|maximum context length|input token count"
    r"|number of tokens allowed|exceeds? (the )?(available |model's )?context (window|size|length|limit)"
    r"|longer than the maximum model length|input is too long|too many input tokens"
)
_OLLAMA_OVERFLOW_MESSAGE = "the input length exceeds the context length"
_MEDIA_UNSUPPORTED_PATTERN = r"(image|audio) input is not supported|not a multimodal model|support (image|audio) input"
_CONTENT_FILTER_PATTERN = (
    r'"(content_filter|invalid_prompt|[a-z_]{1,40}_policy_violation|(bio|cyber)_policy)"|flagged_input'
)
_UNKNOWN_MODEL_PATTERN = (
    r'model_not_found|deploymentnotfound|"model: |model.{0,200}(not found|does not exist)|not a valid model'
    r"|model identifier is invalid"
)

# For errors in the body of an HTTP 200 response.
_STATUS_BY_PATTERN = (
    (r"rate_limit|resource_exhausted|too_many_requests", 429),
    (r"authentication_error|permission_error|invalid_api_key|unauthenticated", 401),
    (r"not_found", 404),
    (r'"(data_residency_mismatch|image_[a-z_]{1,30}|[a-z_]{1,30}_image(_file|_media_type)?)"', 400),
    (rf"invalid_|request_too_large|{_CONTEXT_OVERFLOW_PATTERN}|{_BILLING_PATTERN}|{_CONTENT_FILTER_PATTERN}", 400),
)

_HINTS: dict[type[LMError], str] = {
    LMAuthError: " Check that the API key is valid and has access to this model.",
    LMBillingError: " The account's credit or quota is exhausted, so a retry will fail.",
    ContextWindowExceededError: " Shorten the inputs, demos or history, or use a model with a longer context.",
    LMUnsupportedModelError: " Check the model name.",
}


def map_http_error(status: int, headers: Mapping[str, str], body: bytes) -> LMError:
    """Return the error for an unsuccessful HTTP response.

    Args:
        status: The response status.
        headers: The response headers, with case-insensitive lookup.
        body: The response body.
    """
    try:
        payload = from_json(body)
    except ValueError:
        payload = body.decode(errors="replace")
    error = map_error_payload(payload, status)
    retry_after = _parse_retry_after(headers)
    if retry_after is not None:
        if status == 402:  # sent by OpenRouter while in-flight requests reserve the balance
            error = LMRateLimitError(f"HTTP 402: {_extract_message(payload)}", status=status)
        error.retry_after = retry_after
    should_retry = headers.get("x-should-retry")
    if should_retry in ("true", "false"):
        error.retryable = should_retry == "true" and not isinstance(error, LMAuthError | LMBillingError)
    return error


def map_error_payload(payload: object, status: int | None = None, *, usage: Usage | None = None) -> LMError:
    """Return the error that a provider's error object describes.

    Args:
        payload: The parsed error object, or the text of the response.
        status: The HTTP status, or None for an error in the body of an HTTP 200 response.
        usage: The usage billed for the failed request.
    """
    text = to_json(payload).decode()[:20_000].lower()
    error_class = _classify_error(status or _infer_status(text), text)
    retry_delay = re.search(r'"retrydelay":"(\d{1,9}(\.\d+)?)s"', text)
    hint = _HINTS.get(error_class, "")
    if error_class is LMInvalidRequestError and status in (404, 405):
        hint = " Check api_base."
    if _OLLAMA_OVERFLOW_MESSAGE in text:
        hint += " On Ollama, LM(..., num_ctx=) sets the context size in tokens."
    summary = f"HTTP {status}" if status else "The response contains an error"
    return error_class(
        f"{summary}: {_extract_message(payload).rstrip('.') or 'no details given'}.{hint}",
        status=status,
        retry_after=float(retry_delay[1]) if retry_delay else None,
        usage=usage,
    )


def _classify_error(status: int, text: str) -> type[LMError]:
    if status == 402 or re.search(_BILLING_PATTERN, text):
        return LMBillingError
    if status == 429:
        return LMRateLimitError
    if re.search(_CONTEXT_OVERFLOW_PATTERN, text):
        return ContextWindowExceededError
    if re.search(_MEDIA_UNSUPPORTED_PATTERN, text):  # llama.cpp reports this as HTTP 500
        return LMUnsupportedFeatureError
    if status in (408, 504):
        return LMTimeoutError
    if status in (409, 424) or status >= 500:
        return LMServerError
    if re.search(_CONTENT_FILTER_PATTERN, text):
        return LMRefusalError
    if status in (401, 403, 407) or "api_key_invalid" in text:
        return LMAuthError
    return LMUnsupportedModelError if re.search(_UNKNOWN_MODEL_PATTERN, text) else LMInvalidRequestError


def _infer_status(text: str) -> int:
    if code := re.search(r'"code":"?([45]\d\d)\b', text):
        return int(code[1])
    return next((status for pattern, status in _STATUS_BY_PATTERN if re.search(pattern, text)), 500)


def _extract_message(payload: object) -> str:
    """Return the error message from any provider's error format."""
    if isinstance(payload, list) and len(payload) == 1:
        return _extract_message(payload[0])
    if isinstance(payload, str):
        return " ".join(payload.split())
    if not isinstance(payload, dict):
        return to_json(payload).decode()
    message = payload.get("message", payload.get("Message"))  # AWS uses both
    if isinstance(message, str):
        metadata = payload.get("metadata")
        if isinstance(metadata, dict) and metadata.get("raw"):  # the upstream error, from OpenRouter
            message += f" ({metadata['raw']})"
        if payload.get("param"):
            message += f" (in {payload['param']})"
        return message
    nested_error = payload.get("error") or payload.get("detail")
    return _extract_message(nested_error) if nested_error else to_json(payload).decode()


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) / units_per_second
            if math.isfinite(seconds):
                return max(seconds, 0.0)
    from email.utils import mktime_tz, parsedate_tz

    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after")):
            return max(mktime_tz(date) - time.time(), 0.0)
    return None
