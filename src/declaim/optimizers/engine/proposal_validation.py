"""Reject proposed prompt text that is too long or that copies a training row."""

import re
from functools import cached_property

from declaim.optimizers.engine.row_formatting import format_fields
from declaim.optimizers.engine.search import SearchState

DEFAULT_MAX_GROWTH = 4_000  # Characters that a search may add to a text if `max_instruction_length` is None.
# In characters. A shorter value, such as a label or a name, may be the subject of a valid rule.
MIN_COPIED_LENGTH = 25
FRAGMENT_LENGTH = 60


class ProposalValidator:
    """Validate the instructions and tool descriptions that are proposed in `search`."""

    def __init__(self, search: SearchState) -> None:
        self._search = search

    def accept_text(self, text: str, original_text: str, *, allow_copies: bool = False) -> bool:
        """Return whether `text` may replace the student's `original_text`. A rejection counts as a failed proposal."""
        reason = self._describe_excess_length(text, original_text)
        if not reason and not allow_copies:
            reason = self._describe_copy(text, original_text)
        if reason:
            self._search.record_proposal_failure(ValueError(reason))
        return not reason

    def _describe_excess_length(self, text: str, original_text: str) -> str | None:
        max_length = self._search.options.max_instruction_length or len(original_text) + DEFAULT_MAX_GROWTH
        if len(text) <= max_length:
            return None
        return f"The proposed text has {len(text)} characters, and max_instruction_length is {max_length}."

    def _describe_copy(self, text: str, original_text: str) -> str | None:
        normalized_text = _normalize_text(text)
        normalized_original = _normalize_text(original_text)
        for fragment in self._fragments:
            if fragment not in normalized_text or fragment in normalized_original:
                continue
            # Text that several rows share, such as a template or a long label, is a fact about the task.
            if sum(any(fragment in value for value in values) for values in self._row_values) == 1:
                return f"The proposed text copies {fragment!r} from a training row."
        return None

    @cached_property
    def _row_values(self) -> list[list[str]]:
        """The normalized values of each distinct training row. Lazy, because `optimize` splits the rows first."""
        rows = {row.input_hash: row for row in self._search.train_rows}.values()
        return [[_normalize_text(value) for value in format_fields(vars(row.example)).values()] for row in rows]

    @cached_property
    def _fragments(self) -> list[str]:
        """The distinct pieces of the row values, in row order."""
        pieces = (
            value[start : start + FRAGMENT_LENGTH]
            for values in self._row_values
            for value in values
            for start in range(0, len(value) - MIN_COPIED_LENGTH + 1, FRAGMENT_LENGTH)
        )
        return list(dict.fromkeys(pieces))


def _normalize_text(text: str) -> str:
    """Remove differences of case, punctuation and spacing."""
    return " ".join(re.findall(r"\w+", text.casefold()))
