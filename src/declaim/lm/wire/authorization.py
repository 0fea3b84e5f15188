"""Credentials that can change between requests: tokens that expire, and request signatures."""

from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from math import inf
from time import monotonic
from typing import Protocol

from declaim.core.errors import DeclaimError, LMAuthError
from declaim.lm.provider import ApiKeyFunction
from declaim.runtime.single_flight import SingleFlight
from declaim.runtime.sync_bridge import call_user_function, run_in_thread

# botocore and google-auth refresh credentials several minutes before they expire, so a copy of this age is still valid.
_CREDENTIALS_TTL_SECONDS = 60.0

type KeyGetter = Callable[[], Awaitable[str | None]]


class Authorizer(Protocol):
    """Compute the destination and the credentials of each request."""

    async def authorize_request(
        self, path: str, options: Mapping[str, object], body: bytes
    ) -> tuple[str, dict[str, str]]:
        """Return the URL and the authentication headers of a request.

        Args:
            path: The path that the codec returned.
            options: The request's options, which may select a region.
            body: The request body.
        """


class KeyFunctionAuthorizer:
    """Call the user's `api_key` function before each request.

    Args:
        base_url: The URL that paths are relative to.
        get_api_key: Returns the function's current result.
        build_headers: Returns the headers that carry a key.
    """

    def __init__(
        self, base_url: str, get_api_key: KeyGetter, build_headers: Callable[[str | None], dict[str, str]]
    ) -> None:
        self._base_url = base_url
        self._get_api_key = get_api_key
        self._build_headers = build_headers

    async def authorize_request(
        self, path: str, options: Mapping[str, object], body: bytes
    ) -> tuple[str, dict[str, str]]:
        """Return the URL of `path`, and headers with the function's current result."""
        return self._base_url + path, self._build_headers(await self._get_api_key())


async def call_key_function(key_function: ApiKeyFunction) -> str:
    """Return the validated result of an `api_key` function. Its exceptions propagate unchanged."""
    api_key: object = await call_user_function(key_function)
    if not isinstance(api_key, str):
        raise LMAuthError(f"The api_key function must return a str, got a {type(api_key).__name__}.")
    api_key = api_key.strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise LMAuthError("The api_key function must return a non-empty, single-line ASCII str.")
    return api_key


def build_bearer_header(token: str | None) -> dict[str, str]:
    """Return the `Authorization` header for `token`, or no header for None."""
    return {"Authorization": f"Bearer {token}"} if token else {}


class CredentialCache[T]:
    """Cache the result of a blocking credential lookup, which concurrent requests share.

    Args:
        load_credentials: Returns the current credentials. It runs on a worker thread.
    """

    _credentials: T

    def __init__(self, load_credentials: Callable[[], T]) -> None:
        self._load_credentials = load_credentials
        self._expires_at = -inf
        self._lookups: SingleFlight[DeclaimError] = SingleFlight()

    async def get_credentials(self) -> T:
        """Return the cached credentials, loading them first if they are stale."""
        while monotonic() >= self._expires_at:
            flight, is_leader = self._lookups.join_flight(None)
            if not is_leader:
                if leader_error := await self._lookups.wait_for_outcome(flight):
                    raise copy(leader_error)
                continue
            failure = None
            try:
                self._credentials = await run_in_thread(self._load_credentials)
                self._expires_at = monotonic() + _CREDENTIALS_TTL_SECONDS
            except DeclaimError as error:
                failure = copy(error)  # the provider modifies the error that it receives
                raise
            finally:
                self._lookups.publish_outcome(flight, failure)
        return self._credentials
