"""Removal of credentials from URLs and errors."""

import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from declaim.lm.provider import Endpoint

REDACTED = "[hidden]"
_SECRET_PARAMETER_PATTERN = re.compile("key|token|secret|sig|auth|pass|pwd|code|credential", re.IGNORECASE)


def _is_secret_parameter(parameter: str) -> bool:
    return bool(_SECRET_PARAMETER_PATTERN.search(parameter.partition("=")[0]))


def strip_url_credentials(url: str | None) -> str | None:
    """Return `url` without its user, password or any query parameter that is named like a credential."""
    if url is None:
        return None
    parts = urlsplit(url)
    query = "&".join(parameter for parameter in parts.query.split("&") if not _is_secret_parameter(parameter))
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, query, ""))


def _iterate_secrets(endpoint: Endpoint) -> Iterator[str]:
    if isinstance(endpoint.api_key, str):
        yield endpoint.api_key
    for value in endpoint.extra_headers.values():
        yield value
        yield value.rpartition(" ")[2]  # the token in "Bearer TOKEN"
    url = urlsplit(endpoint.api_base or "")
    if url.username or url.password:
        yield url.password or url.username or ""
        yield b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
    yield from (parameter.partition("=")[2] for parameter in url.query.split("&") if _is_secret_parameter(parameter))
    yield from (value.strip() for name, value in os.environ.items() if name.endswith("_API_KEY"))


def compile_secret_pattern(secrets: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of `secrets`, literally or percent-encoded."""
    variants: set[str] = set()
    for secret in secrets:
        variants.update((secret, unquote(secret), quote(secret, safe="")))
    alternatives = []
    for variant in sorted(variants, key=len, reverse=True):
        if len(variant) >= 8:
            alternatives.append(re.escape(variant))
        elif len(variant) >= 4:  # a short placeholder key must not match inside ordinary words
            alternatives.append(rf"(?<!\w){re.escape(variant)}(?!\w)")
    return re.compile("|".join(alternatives) or "(?!)")


def redact_error(error: BaseException, endpoint: Endpoint) -> None:
    """Redact the credentials of `endpoint` that a server echoed in `error`, and detach causes that contain one."""
    pattern = compile_secret_pattern(_iterate_secrets(endpoint))
    error.args = tuple(pattern.sub(REDACTED, arg) if isinstance(arg, str) else arg for arg in error.args)
    if any(pattern.search(f"{cause} {cause!r}") for cause in _collect_causes(error)):
        error.__cause__ = None
        error.__context__ = None


def _collect_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    for exception in chain:
        for cause in (exception.__cause__, exception.__context__):
            if cause and cause not in chain:
                chain.append(cause)
    return chain[1:]
