"""Retry flags on transport and provider errors."""

from declaim.core.errors import LMError


def mark_resendable[E: LMError](error: E) -> E:
    """Mark `error` for an immediate resend that does not count against `num_retries`, and return it.

    Args:
        error: A failure whose cause has already been fixed.
    """
    vars(error).update(resend=True, retryable=True, retry_after=0.0)
    return error


def mark_non_retryable[E: LMError](error: E) -> E:
    """Disable retries for `error`, and return it.

    Args:
        error: A permanent failure of a class that is retryable by default.
    """
    error.retryable = False
    return error
