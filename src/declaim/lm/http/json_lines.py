"""A parser for newline-delimited JSON streams that runs in linear time for any chunking of the stream."""

from declaim.core.errors import LMError
from declaim.lm.http.sse import MAX_EVENT_BYTES


class JsonLinesParser:
    """Split a stream into its non-empty lines. It has the interface of `SseParser`."""

    def __init__(self) -> None:
        self._partial_line = bytearray()

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        """Return each line that `chunk` completes.

        Args:
            chunk: The next bytes of the stream.
        """
        *lines, remainder = chunk.split(b"\n")
        if lines:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._partial_line += remainder
        if len(self._partial_line) > MAX_EVENT_BYTES:
            raise LMError(f"A stream event exceeds the size limit of {MAX_EVENT_BYTES // 2**20} MiB.")
        return [line for line in lines if line.strip()]

    def feed_eof(self) -> list[bytes]:
        """Return the last line, if the server omitted the final line break."""
        return self.feed_chunk(b"\n")
