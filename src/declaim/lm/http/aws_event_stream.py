"""A parser of AWS's binary event streams, with the interface of `SseParser`."""

from botocore.eventstream import EventStreamBuffer, EventStreamMessage, ParserError
from pydantic_core import to_json

from declaim.core.errors import LMTransportError


class AwsEventStreamParser:
    """Extract each event as the JSON object `{event type: payload}`, which is how AWS's SDKs represent it."""

    def __init__(self) -> None:
        self._buffer = EventStreamBuffer()

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        """Return each event that `chunk` completes.

        Args:
            chunk: The next bytes of the stream.
        """
        self._buffer.add_data(chunk)
        try:
            return [_encode_event(message) for message in self._buffer]
        except ParserError as error:
            raise LMTransportError(f"The event stream is corrupt ({error}).") from None

    def feed_eof(self) -> list[bytes]:
        """Return no event, because a frame that is incomplete at the end of the stream has no checksum."""
        return []


def _encode_event(message: EventStreamMessage) -> bytes:
    headers = message.headers
    event_type = headers.get(":event-type") or headers.get(":exception-type")
    if event_type is None:
        return to_json({"error": {"code": headers.get(":error-code"), "message": headers.get(":error-message")}})
    return b"{%s:%s}" % (to_json(event_type), message.payload or b"{}")
