"""The options that `Module.batch` and `Parallel` have in addition to those of `forward_all`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

from declaim.core.errors import DeclaimError
from declaim.core.validation import require_int
from declaim.runtime.settings import get_run_defaults


class TooManyErrors(DeclaimError):
    """A batch reached `max_errors`. `results` has the result or the exception of each row that was started."""

    results: Sequence[Any] = ()


class BatchKeywords(TypedDict, total=False):
    max_errors: int | None
    provide_traceback: bool | None
    timeout: float | None
    straggler_limit: int | None


@dataclass(kw_only=True)
class BatchOptions:
    """See `Parallel` for the meaning of each option."""

    num_threads: int | None = None
    max_errors: int | None = None
    return_failed_examples: bool = False
    provide_traceback: bool | None = None
    disable_progress_bar: bool = False
    timeout: float | None = None
    straggler_limit: int | None = None

    def apply_settings(self) -> Self:
        """Return a validated copy in which the current settings replace the unset options."""
        if self.max_errors is not None:
            require_int("max_errors", self.max_errors, minimum=0)
        return replace(self, **get_run_defaults(self))

    def record_failure(self, error: Exception, failure_count: int, results: Sequence[object]) -> None:
        """Log `error` if `provide_traceback` is set, and raise `TooManyErrors` if `failure_count` is the limit."""
        if self.provide_traceback:
            logging.getLogger("declaim").error("A row of the batch failed", exc_info=error)
        if self.max_errors is not None and failure_count >= self.max_errors:
            abort = TooManyErrors(f"{failure_count} rows failed (max_errors={self.max_errors}). The last: {error!r}")
            abort.results = results
            raise abort from error


def split_failures(rows: Sequence[object], results: list[Any]) -> tuple[list[Any], list[object], list[Exception]]:
    """Return the results with None for each failure, the rows that failed, and their exceptions."""
    failed_rows = [row for row, result in zip(rows, results, strict=True) if isinstance(result, Exception)]
    errors = [result for result in results if isinstance(result, Exception)]
    return [None if isinstance(result, Exception) else result for result in results], failed_rows, errors
