"""An LM on a loopback server."""

import os
from contextlib import contextmanager

from support.http_stub import HttpStub, make_error_reply

from declaim import LM

IMMEDIATE_RETRY_HEADERS = {"retry-after-ms": "1"}


def make_failure_reply(status, message="failed", **error):
    """Return an error response with a 1 ms Retry-After, so that no test waits for a backoff."""
    return make_error_reply(status, message, headers=IMMEDIATE_RETRY_HEADERS, **error)


@contextmanager
def serve_lm(*replies, model=None, **options):
    """Yield an LM and its server. The model name is unique, so a reused port inherits no rate limiter state."""
    with HttpStub(*replies) as stub:
        yield LM(model or f"openai/m-{os.urandom(4).hex()}", api_base=stub.url + "/v1", **options), stub
