"""Proxy and certificate authority (CA) settings from environment variables."""

import os
import ssl
from contextlib import suppress
from functools import cache
from ipaddress import ip_address, ip_network
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from declaim.core.errors import ConfigurationError

CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")


def get_ssl_context() -> ssl.SSLContext | bool:
    """Return a context that trusts the certificates in `CA_VARIABLES`, or True (aiohttp's default) if none is set."""
    ca_paths = tuple((name, os.environ[name]) for name in CA_VARIABLES if os.environ.get(name))
    return _create_ssl_context(ca_paths) if ca_paths else True


@cache
def _create_ssl_context(ca_paths: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()  # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR
    for name, path in ca_paths:
        try:
            if name == "SSL_CERT_FILE":
                os.stat(path)
            elif name == "REQUESTS_CA_BUNDLE" and path != os.environ.get("SSL_CERT_FILE"):
                if os.path.isdir(path):
                    context.load_verify_locations(capath=path)
                else:
                    context.load_verify_locations(cafile=path)
        except OSError as error:
            raise ConfigurationError(f"Could not load certificates from {name}={path!r} ({error}).") from None
    return context


def get_proxy(url: URL) -> URL | None:
    """Return the proxy selected by `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, in upper or lower case.

    Args:
        url: The request URL.
    """
    proxies = getproxies_environment()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or _matches_no_proxy(url, proxies.get("no", "")):
        return None
    address = proxies[scheme].strip()
    with suppress(ValueError):
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise ConfigurationError(
        f"{scheme.upper()}_PROXY must be an http:// or https:// URL; SOCKS is not supported. "
        f"Set {url.scheme.upper()}_PROXY to an HTTP proxy, or add {url.host} to NO_PROXY."
    )


def _matches_no_proxy(url: URL, no_proxy: str) -> bool:
    entries = [entry.strip().removeprefix("*.") for entry in no_proxy.split(",")]
    for entry in entries:
        with suppress(ValueError):
            if ip_address(url.host or "") in ip_network(entry.strip("[]"), strict=False):
                return True
    return "*" in entries or bool(proxy_bypass_environment(f"{url.host}:{url.port}", {"no": ",".join(entries)}))
