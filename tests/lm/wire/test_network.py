"""Proxies, certificates and connections."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import os
import socket
import ssl
import subprocess
import sys
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.apis import CHAT
from support.http_stub import HttpStub, StubResponse, make_chat_reply, wait_until

import declaim
from declaim.lm.http.environment import CA_VARIABLES
from declaim.lm.http.timeouts import GracefulTimeout


@pytest.fixture
def https_stub(tmp_path, monkeypatch):
    """Yield an HTTPS server. `pem` is the path of its self-signed certificate."""
    for name in CA_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, key_file, encoding = tmp_path / "certificate.pem", tmp_path / "key.pem", serialization.Encoding.PEM
    pem.write_bytes(builder.add_extension(addresses, critical=False).sign(key, hashes.SHA256()).public_bytes(encoding))
    key_file.write_bytes(key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key_file)
    with HttpStub(make_chat_reply("Hi."), ssl=context) as server:
        server.pem = str(pem)
        yield server


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_proxy_is_read_from_environment(variable, stub, other_stub, monkeypatch):
    monkeypatch.setenv(variable, other_stub.url.replace("//", "//me:word@"))
    assert CHAT.create_lm(stub)("Hello.") == ["ok"]
    (request,) = other_stub.requests
    assert request.path.startswith(stub.url) and not stub.connections
    assert request.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:word').decode()}"


@pytest.mark.parametrize("no_proxy", ["127.0.0.1", "example.com, 127.0.0.0/8", "*"])
def test_no_proxy_bypasses_proxy(no_proxy, stub, other_stub, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", other_stub.url)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    CHAT.create_lm(stub)("Hello.")
    assert stub.requests and not other_stub.connections


def test_https_proxy_receives_connect_without_api_key(https_stub, other_stub, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", other_stub.url.replace("//", "//me:word@"))
    other_stub.replies = [StubResponse(status=407)]
    with pytest.raises(declaim.LMTransportError, match="proxy returned HTTP 407") as caught:
        CHAT.create_lm(https_stub, api_key="my-secret", num_retries=2)("Hello.")
    (request,) = other_stub.requests
    assert (request.method, request.path) == ("CONNECT", f"127.0.0.1:{https_stub.port}")
    assert "my-secret" not in str(request) and "word" not in str(caught.value)


async def test_tunnel_does_not_expose_api_key_or_prompt(https_stub, monkeypatch):
    relayed = bytearray()

    async def relay_bytes(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while chunk := await reader.read(2**16):
                relayed.extend(chunk)
                writer.write(chunk)

    async def handle_tunnel(reader, writer):
        relayed.extend(await reader.readuntil(b"\r\n\r\n"))
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", https_stub.port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(relay_bytes(reader, upstream_writer), relay_bytes(upstream_reader, writer))
        tunnel_closed.set()

    tunnel_closed, proxy = asyncio.Event(), await asyncio.start_server(handle_tunnel, "127.0.0.1", 0)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:word@127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    monkeypatch.setenv("SSL_CERT_FILE", https_stub.pem)
    lm = CHAT.create_lm(https_stub, api_key="my-secret")
    with contextlib.closing(proxy):
        assert [await lm.acall("Hello."), await lm.acall("Hello.")] == [["Hi."]] * 2
        https_stub.drop_connections()
        await tunnel_closed.wait()
    assert relayed.count(b"CONNECT ") == 1 and b"my-secret" not in relayed and b"Hello." not in relayed
    assert "proxy-authorization" not in https_stub.requests[0].headers


def test_socks_proxy_is_rejected_and_not_bypassed(stub, other_stub, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{other_stub.port}")
    with pytest.raises(declaim.ConfigurationError, match="SOCKS"):
        CHAT.create_lm(stub)("Hello.")
    assert not stub.connections


def test_untrusted_certificate_error_is_not_retryable(https_stub):
    with pytest.raises(declaim.LMTransportError, match="SSL_CERT_FILE") as caught:
        CHAT.create_lm(https_stub)("Hello.")
    assert not caught.value.retryable and not https_stub.requests


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_private_ca_is_read_from_environment(variable, https_stub, monkeypatch):
    monkeypatch.setenv(variable, https_stub.pem + ".missing")
    with pytest.raises(declaim.ConfigurationError, match=variable):
        CHAT.create_lm(https_stub)("Hello.")
    monkeypatch.setenv(variable, https_stub.pem)
    assert CHAT.create_lm(https_stub)("Hello.") == ["Hi."]


LAZY_IMPORT_SCRIPT = """
import asyncio, sys
import declaim

lm = declaim.LM("openai/m", api_base=sys.argv[1])
assert "aiohttp" not in sys.modules
lm("Hello.")
asyncio.run(lm.acall("Hello."))
assert not any(f"declaim.lm.wire.{name}" in sys.modules for name in ("anthropic", "gemini", "openai_responses"))

import aiohttp
assert not vars(aiohttp.connector._SSL_CONTEXT_VERIFIED).keys() & {"wrap_bio", "wrap_socket"}

async def send_application_request():
    async with aiohttp.ClientSession() as session, session.post(sys.argv[2]) as response:
        print(response.status)

asyncio.run(send_application_request())
"""


def test_http_stack_is_imported_lazily_and_leaves_aiohttp_unmodified(stub, https_stub):
    command = [sys.executable, "-W", "default::ResourceWarning", "-c", LAZY_IMPORT_SCRIPT, stub.url, https_stub.url]
    process = subprocess.run(
        command, env=os.environ | {"SSL_CERT_FILE": https_stub.pem}, capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("200\n", "")


def test_connection_is_reused_and_stores_no_cookies(stub):
    stub.replies = [StubResponse(make_chat_reply("Hi."), headers={"Set-Cookie": "session=1"})]
    for _ in range(3):
        CHAT.create_lm(stub)("Hello.")
    assert stub.connections == 1 and "cookie" not in stub.requests[-1].headers


def test_stale_connection_does_not_consume_retry(stub):
    lm = CHAT.create_lm(stub, num_retries=0)
    for _ in range(3):
        assert lm("Hello.") == ["ok"]
        stub.drop_connections()


def test_concurrent_requests_are_unlimited_and_sockets_close_with_loop(stub):
    count, all_received = 200, asyncio.Event()

    async def reply_after_all_received(request):
        if len(stub.requests) == count:
            all_received.set()
        await all_received.wait()
        return request.json["messages"][0]["content"]

    async def send_all(lm):
        return await asyncio.gather(*(lm.acall(str(index)) for index in range(count)))

    stub.replies = [reply_after_all_received]
    assert asyncio.run(send_all(CHAT.create_lm(stub))) == [[str(index)] for index in range(count)]
    wait_until(lambda: not stub.open_connections)


async def test_timeouts_nest_and_propagate_cancellation():
    for outer, inner in (0.01, 60), (60, 0.01), (0.01, 0.01):
        with pytest.raises(TimeoutError):
            async with GracefulTimeout(outer), GracefulTimeout(inner):
                await asyncio.Event().wait()
    assert not asyncio.current_task().cancelling()

    async def wait_with_timeout():
        async with GracefulTimeout(60):
            await asyncio.Event().wait()

    task = asyncio.create_task(wait_with_timeout())
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_timeout_has_grace_period_after_blocked_loop():
    async def read_while_loop_is_blocked(create_timeout):
        client_socket, server_socket = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=client_socket)

        def respond_and_block():
            server_socket.send(b"response")
            time.sleep(0.05)

        with server_socket, contextlib.closing(writer):
            async with create_timeout(0.01):
                asyncio.get_running_loop().call_soon(respond_and_block)
                return await reader.read(100)

    assert await read_while_loop_is_blocked(GracefulTimeout) == b"response"
    with pytest.raises(TimeoutError):
        await read_while_loop_is_blocked(asyncio.timeout)
