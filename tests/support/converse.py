"""Responses of Amazon Bedrock's Converse API, and the frames of its event stream."""

import json
import struct
import zlib

EVENT_STREAM = {"Content-Type": "application/vnd.amazon.eventstream"}
USAGE = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}


def make_reply(text, stop_reason="end_turn"):
    return {"output": {"message": {"content": [{"text": text}]}}, "stopReason": stop_reason, "usage": USAGE}


def encode_frame(event_type, payload, header=":event-type"):
    headers = struct.pack(">B", len(header)) + header.encode() + struct.pack(">BH", 7, len(event_type))
    headers += event_type.encode()
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def encode_delta(index, **delta):
    return encode_frame("contentBlockDelta", {"contentBlockIndex": index, "delta": delta})
