"""A size-bounded log of recent LM calls."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from declaim.core.messages import Message, Prefix, Reply

MAX_ENTRIES = 1000
MAX_CHARACTERS = 16_000_000

# (character count, timestamp, prefix, messages, options, reply). Most are never read, so dicts are built on access.
type CallLogRecord = tuple[int, float, Prefix, tuple[Message, ...], dict[str, Any], Reply]


class CallLog(Sequence[dict[str, Any]]):
    """The most recent calls, oldest first. Copies and pickles are empty, so that they contain no prompts."""

    def __init__(self) -> None:
        self._records: deque[CallLogRecord] = deque(maxlen=MAX_ENTRIES)
        self._character_count = 0  # an upper bound, recomputed only when it exceeds MAX_CHARACTERS

    def add_record(self, record: CallLogRecord) -> None:
        """Append `record`, evicting the oldest records if the log exceeds its limits."""
        self._records.append(record)
        self._character_count += record[0]
        if self._character_count > MAX_CHARACTERS:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        self._character_count = sum(record[0] for record in self._records.copy())
        try:
            while self._character_count > MAX_CHARACTERS // 2 and len(self._records) > 1:
                self._character_count -= self._records.popleft()[0]
        except IndexError:  # another thread cleared it
            self._character_count = 0

    def ends_with(self, record: CallLogRecord) -> bool:
        """Return whether `record` is the most recent record, by identity."""
        return bool(self._records) and self._records[-1] is record

    def clear(self) -> None:
        self._records.clear()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [_to_history_entry(record) for record in list(self._records)[index]]
        return _to_history_entry(self._records[index])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(_to_history_entry, self._records.copy())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallLog | list) and list(self) == list(other)

    def __add__(self, other: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        return [*self, *other]

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[object, ...]:
        return CallLog, ()


def _to_history_entry(record: CallLogRecord) -> dict[str, Any]:
    _, timestamp, prefix, messages, options, reply = record
    usage = reply.usage
    return {
        "model": reply.model,
        "messages": [message.copy() for message in (*prefix.messages, *messages)],
        "kwargs": {**options},
        "outputs": [choice.text for choice in (reply, *reply.others)],
        "response": reply,
        "usage": {name: getattr(usage, name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
        "cost": usage.cost,
        "cached": reply.cached,
        "timestamp": timestamp,
    }
