"""A server-sent events parser that runs in linear time for any chunking of the stream."""

from declaim.core.errors import LMError

MAX_EVENT_BYTES = 32 * 2**20


class SseParser:
    """Extract each event's data from a stream. Parsing is done on bytes, so a chunk may end inside a character."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []
        self._data_lines: list[bytes] = []
        self._buffered_size = 0
        self._ended_with_cr = False

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes.

        Args:
            chunk: The next bytes of the stream.
        """
        if self._ended_with_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
            self._ended_with_cr = False
        if not chunk:
            return []
        self._ended_with_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()  # unlike `str`, `bytes` splits at CR and LF only
        remainder = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial_line:
            self._buffered_size -= sum(map(len, self._partial_line))
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        events = []
        for line in lines:
            if not line:
                if data := b"\n".join(self._data_lines).strip():
                    events.append(data)
                self._data_lines.clear()
                self._buffered_size = 0
            elif line.startswith((b"data:", b"\xef\xbb\xbfdata:")):
                self._append_to_buffer(self._data_lines, line[line.index(b":") + 1 :].removeprefix(b" "))
        if remainder:
            self._append_to_buffer(self._partial_line, remainder)
        return events

    def feed_eof(self) -> list[bytes]:
        """Return the data of the last event, if the server omitted the final blank line."""
        return self.feed_chunk(b"\r\n\r\n")

    def _append_to_buffer(self, buffer: list[bytes], data: bytes) -> None:
        self._buffered_size += len(data)
        if self._buffered_size > MAX_EVENT_BYTES:
            raise LMError(f"A stream event exceeds the size limit of {MAX_EVENT_BYTES // 2**20} MiB.")
        buffer.append(data)
