"""Response headers, the access log, metrics, traces and worker processes."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.http_stub import HttpStub, wait_until
from support.served import Client, run_server

import declaim
from declaim import LM, Predict, create_app

BODY = {"q": "a private question"}
REPLY = '{"a": "a private answer"}'


def get_metric(client, name, **labels):
    families = text_string_to_metric_families(client("/metrics", authorization="Bearer s3cret").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def run_command(stub, *flags, **environment):
    command = [sys.executable, "-m", "declaim", "serve", "q -> a", "--lm", "openai/m", "--api-base", stub.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--port", "0", *flags], env=os.environ | environment, **pipes) as server:
        try:
            yield server, Client(int(re.search(r":(\d+)$", server.stderr.readline())[1]))
        finally:
            server.kill()


def test_headers_log_and_metrics_agree_and_contain_no_prompt(caplog):
    caplog.set_level(logging.INFO, "declaim.access")
    token = {"authorization": "Bearer s3cret"}
    with HttpStub(REPLY) as stub:
        program = Predict("q -> a", lm=LM("openai/m", api_base=stub.url))
        usage = program(**BODY).metadata.usage
        with run_server(create_app(program, token="s3cret")) as client:
            headers = client("/run", BODY, x_request_id="from-proxy", **token).headers
            streamed = client("/stream", BODY, x_request_id="not/valid", **token)
            rejected = client("/metrics")
            assert client("/private").status == 404
            assert get_metric(client, "declaim_requests_total", route="/run", status="200") == 1
            assert get_metric(client, "declaim_request_duration_seconds_count", route="/stream") == 1
            assert get_metric(client, "declaim_lm_tokens_total", type="prompt") == 2 * usage.prompt_tokens > 0
    assert (headers["x-request-id"], headers["declaim-lm-requests"]) == ("from-proxy", "1")
    assert int(headers["declaim-completion-tokens"]) == usage.completion_tokens
    assert re.fullmatch("[0-9a-f]{24}", streamed.headers["x-request-id"])
    assert json.loads(re.search("^: usage (.*)", streamed.text, re.MULTILINE)[1])["requests"] == 1
    assert rejected.status == 401 and rejected.headers["declaim-program-hash"] == headers["declaim-program-hash"]
    line = json.loads(caplog.messages[0])
    assert (line["request_id"], line["status"], line["prompt_tokens"]) == ("from-proxy", 200, usage.prompt_tokens)
    assert "private" not in caplog.text and "s3cret" not in caplog.text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="workers are forked")
def test_workers_share_metrics_and_are_restarted():
    with HttpStub(REPLY) as stub, run_command(stub, "--workers", "2", "--access-log") as (server, client):
        supervisor = psutil.Process(server.pid)
        assert [client("/run", BODY).status for _ in range(5)] == [200] * 5
        wait_until(lambda: get_metric(client, "declaim_requests_total", route="/run") == 5)
        workers = supervisor.children()
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        wait_until(lambda: len(set(supervisor.children()) - set(workers)) == 2)
        assert client("/run", BODY).status == 200
        wait_until(lambda: get_metric(client, "declaim_requests_total", route="/run") == 6)
        server.send_signal(signal.SIGTERM)
        printed, logged = server.communicate(timeout=60)
    assert server.returncode == 0 and "Traceback" not in logged
    assert [json.loads(line)["route"] for line in printed.splitlines()].count("/run") == 6


def test_trace_files_and_spans_are_written(tmp_path):
    exports = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    trace_id = "0af7651916cd43dd8448eb211c80319c"
    with HttpStub(REPLY) as stub, HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        environment = {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{collector.server_port}/v1/traces",
            "OTEL_SDK_DISABLED": "false",
            "no_proxy": "127.0.0.1",
        }
        with run_command(stub, "--otel", "--trace-dir", tmp_path / "traces", **environment) as (server, client):
            response = client("/run", BODY, traceparent=f"00-{trace_id}-b7ad6b7169203331-01")
            server.send_signal(signal.SIGTERM)
            assert server.wait(60) == 0
        collector.shutdown()
    (path,) = (tmp_path / "traces").glob(f"*-{response.headers['x-request-id']}.jsonl")
    assert declaim.Trace.load(path).spans[0].inputs == BODY and path.stat().st_mode & 0o077 == 0
    exported = b"".join(exports)
    assert exported.count(bytes.fromhex(trace_id)) == 3  # the request, the predictor and the model call
    assert b"POST /run" in exported and b"private" not in exported
