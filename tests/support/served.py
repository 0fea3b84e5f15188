"""An ASGI app on a real loopback socket, and a small client for it."""

import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager
from typing import NamedTuple

import uvicorn


class HttpResponse(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        frames = [frame.split("\n") for frame in self.text.split("\n\n") if frame.startswith("event: ")]
        return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in frames]


class Client:
    def __init__(self, port):
        self.port = port

    def start_request(self, path, body=None, **headers):
        """Start a request and return its connection. A body that is not JSON data is sent unchanged."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {
            name.replace("_", "-"): value for name, value in {"content_type": "application/json", **headers}.items()
        }
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def send_delete(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("DELETE", path)
        return read_response(connection)

    def __call__(self, path, body=None, **headers):
        return read_response(self.start_request(path, body, **headers))


def read_response(connection):
    with closing(connection):
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read().decode())


@contextmanager
def run_server(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield Client(port)
        finally:
            server.should_exit = True
            thread.join(30)
