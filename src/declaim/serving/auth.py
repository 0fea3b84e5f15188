"""Bearer token, Host and Origin checks."""

import hmac
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import ip_address

from starlette.requests import Request

from declaim.core.errors import ConfigurationError
from declaim.serving.errors import HttpError


@lru_cache(maxsize=64)  # parsing an address costs a tenth of a request's CPU time
def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@lru_cache(maxsize=64)
def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _normalize_names(names: Iterable[str]) -> frozenset[str]:
    if isinstance(names, str):
        names = [names]
    return frozenset(name.lower().rstrip("/") for name in names)


def _parse_host(authority: str) -> str:
    if authority.startswith("["):  # IPv6
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0]


class RequestAuthorizer:
    """Rejects unauthenticated and cross-site requests. The arguments are those of `create_app`."""

    def __init__(self, token: str | bool | None, allowed_hosts: Iterable[str], allowed_origins: Iterable[str]) -> None:
        if token is True or (isinstance(token, str) and not token.strip()):
            raise ConfigurationError("token must be a non-empty str. Generate one with secrets.token_urlsafe().")
        self._token = token.strip().encode() if token else None
        self._loopback_only = token is None
        self._allowed_hosts = _normalize_names(allowed_hosts)
        self._allowed_origins = _normalize_names(allowed_origins)

    def check_host_and_origin(self, request: Request) -> None:
        """Raise `HttpError` unless the local address, the Host header and the origin of `request` are allowed."""
        headers = request.headers
        local_address = (request.scope.get("server") or ("", 0))[0]
        if self._loopback_only and _is_ip_address(local_address) and not is_loopback(local_address):
            raise HttpError(403, "Forbidden", "Without a token, this program is served on loopback only.")
        authority = headers.get("host", "").lower()
        if not self._is_allowed_host(_parse_host(authority)):
            raise HttpError(400, "WrongHost", "The Host header is not allowed. Add the host name to allowed_hosts.")
        origin = headers.get("origin", "").lower()
        if origin in self._allowed_origins:
            return
        is_from_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_from_other_site or (origin and origin.partition("://")[2] != authority):
            raise HttpError(403, "Forbidden", "Cross-site requests are rejected. Add the origin to allowed_origins.")

    def _is_allowed_host(self, host: str) -> bool:
        if is_loopback(host) or host in self._allowed_hosts:
            return True
        # DNS rebinding requires a host name, so it cannot use an IP address.
        return not self._loopback_only and _is_ip_address(host)

    def check_token(self, request: Request) -> None:
        """Raise `HttpError` if a token is configured and `request` does not carry it."""
        if self._token is None:
            return
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(credentials.strip().encode("latin-1"), self._token):
            message = "Send the header 'Authorization: Bearer TOKEN'."
            raise HttpError(401, "Unauthorized", message, headers={"WWW-Authenticate": "Bearer"})
