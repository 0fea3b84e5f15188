"""Classify the reason that generation ended. Gateways forward their upstream's value, so all APIs share one table."""

from declaim.core.errors import ContextWindowExceededError, LMRefusalError, LMServerError
from declaim.core.usage import Usage
from declaim.lm.http.errors import mark_non_retryable

_NORMAL_REASONS = frozenset(
    {"stop", "stop_sequence", "end_turn", "end", "eos", "eos_token", "complete", "completed"}
    | {"tool_calls", "tool_call", "tool_use", "function_call"}
)
_TRUNCATION_REASONS = frozenset({"length", "model_length", "max_tokens", "max_output_tokens", "continuation"})
_POLICY_REASONS = frozenset(
    {"content_filter", "content_filtered", "guardrail_intervened", "refusal", "sensitive", "safety", "recitation"}
    | {"language", "blocklist", "prohibited_content", "spii", "escalation", "pup_limited_disabled", "model_armor"}
    | {"image_safety", "image_prohibited_content", "image_recitation", "image_other"}
)
_TEMPORARY_REASONS = frozenset(
    {"error", "abort", "network_error", "timeout", "insufficient_system_resource", "other", "finish_reason_unspecified"}
    | {"malformed_function_call", "malformed_response", "malformed_model_output", "malformed_tool_use"}
    | {"unexpected_tool_call", "too_many_tool_calls", "schema_enforcement_failed"}
)


def check_finish_reason(reason: str | None, usage: Usage, details: str = "") -> bool:
    """Return whether a reply reached the token limit. Raise an `LMError` for any other abnormal or unknown reason.

    Args:
        reason: The provider's finish reason. A missing reason counts as a normal stop.
        usage: The usage billed for the request.
        details: The provider's explanation, which is appended to the error message.
    """
    if not reason:
        return False
    name = reason.lower()
    if name in _NORMAL_REASONS:
        return False
    if name in _TRUNCATION_REASONS:
        return True
    suffix = f"(finish reason {reason!r}). {details}".strip()
    if name in _POLICY_REASONS:
        raise LMRefusalError(f"The provider's content filter blocked the reply {suffix}", usage=usage)
    if name == "model_context_window_exceeded":
        raise ContextWindowExceededError(
            f"The reply filled the context window {suffix} Shorten the prompt.", usage=usage
        )
    if name in _TEMPORARY_REASONS:
        raise LMServerError(f"The server aborted the reply {suffix}", usage=usage)
    # An unknown reason may be permanent, and every retry is billed.
    raise mark_non_retryable(LMServerError(f"The reply may be incomplete: it ended abnormally {suffix}", usage=usage))
