"""Model resolution, conversion and loading, and process lifecycle with a loaded model."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest

from declaim.core.errors import LMUnsupportedModelError
from declaim.core.messages import Prefix, Request
from declaim.lm.local import server
from declaim.lm.local.download import resolve_gguf_path
from declaim.lm.local.provider import LocalProvider
from declaim.runtime.sync_bridge import run_sync

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRELUDE = f"""
import os, sys, threading
from declaim.core.messages import Prefix, Request
from declaim.lm.local.provider import LocalProvider
from declaim.lm.local.download import resolve_gguf_path
from declaim.runtime.sync_bridge import run_sync
def generate_reply(name={MODEL!r}, on_delta=None, schema=None, max_tokens=1):
    request = Request(Prefix((), schema), [{{"role": "user", "content": "Hi"}}], {{"max_tokens": max_tokens}}, on_delta)
    return run_sync(LocalProvider(name).chat(request))
def print_result(function):
    try:
        print(function())
    except Exception as error:
        print(type(error).__name__, error, flush=True)
"""


def run_python(code, base_env=os.environ, **env):
    command = [sys.executable, "-c", PRELUDE + code]
    process = subprocess.run(command, env={**base_env, **env}, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    return process


def generate_reply(name):
    return run_sync(LocalProvider(str(name)).chat(Request(Prefix(), [{"role": "user", "content": "Hi"}], {})))


def test_cached_model_loads_offline_and_handles_fork_and_exit_during_generation():
    resolve_gguf_path(MODEL)
    process = run_python("""
generate_reply()
assert "huggingface_hub" not in sys.modules
if hasattr(os, "fork"):
    import warnings
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python's own warning
    if os.fork() == 0:
        print_result(generate_reply)
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
started = threading.Event()
options = dict(on_delta=lambda _: started.set(), schema={"type": "array", "minItems": 5000}, max_tokens=8000)
threading.Thread(target=print_result, args=[lambda: generate_reply(**options)], daemon=True).start()
started.wait()
""")
    assert process.stderr == ""
    assert not hasattr(os, "fork") or "ConfigurationError This process was forked" in process.stdout


def test_missing_runtime_error_includes_install_command(tmp_path):
    assert (
        'pip install "declaim[local]"'
        in run_python("sys.modules['xllamacpp'] = None; print_result(generate_reply)").stdout
    )
    (tmp_path / "xllamacpp.py").write_text("raise ImportError('libgomp.so.1: cannot open shared object file')")
    assert "apt-get install libgomp1" in run_python("print_result(generate_reply)", PYTHONPATH=str(tmp_path)).stdout


def test_invalid_variable_error_names_variable():
    assert (
        "DECLAIM_LOCAL_THREADS must be"
        in run_python("print_result(generate_reply)", DECLAIM_LOCAL_THREADS="all").stdout
    )


@pytest.mark.parametrize("name", ["model.gguf", "models/model.gguf", "/no/such/model.gguf", "./a/b/c.gguf", "smol"])
def test_missing_model_file_raises(name):
    with pytest.raises(LMUnsupportedModelError, match="no model file at"):
        generate_reply(name)


def test_invalid_model_file_raises(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(LMUnsupportedModelError, match="not a GGUF file"):
        generate_reply(path)
    writer = gguf.GGUFWriter(path, "abacus")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(LMUnsupportedModelError, match="architecture 'abacus'"):
        generate_reply(path)


@pytest.fixture
def model_directory(tmp_path):
    """Return a directory with a two-tensor model in SmolLM2's format."""
    model_directory = tmp_path / "tiny"
    model_directory.mkdir()
    counts = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "bos_token_id", "eos_token_id"]
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "max_position_embeddings"], 32)
    config = {"model_type": "llama", "rms_norm_eps": 1e-5, "rope_theta": 1e5, **dict.fromkeys(counts, 1), **sizes}
    config["vocab_size"] = 2
    tokenizer = {
        "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
        "added_tokens": [],
        "model": {"vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]]},
    }
    for name, content in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", {"chat_template": "x"})]:
        (model_directory / f"{name}.json").write_text(json.dumps(content))
    rows = np.arange(4, dtype=np.float16).repeat(32).tobytes()
    entry = {"dtype": "F16", "shape": [4, 32], "data_offsets": [0, len(rows)]}
    header = json.dumps({f"model.layers.0.self_attn.{name}_proj.weight": entry for name in "qv"}).encode()
    (model_directory / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + rows)
    return model_directory


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_concurrent_processes_convert_once(model_directory, cache):
    code = (
        f"path = resolve_gguf_path({str(model_directory)!r}); print(path, path.stat().st_ino, path.stat().st_mtime_ns)"
    )
    processes = [subprocess.Popen([sys.executable, "-c", PRELUDE + code], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]
    tensors = gguf.GGUFReader(resolve_gguf_path(str(model_directory))).tensors
    rows = {t.name: gguf.quants.dequantize(t.data, t.tensor_type)[:, 0].round().tolist() for t in tensors}
    assert rows == {"blk.0.attn_q.weight": [0, 2, 1, 3], "blk.0.attn_v.weight": [0, 1, 2, 3]}


def test_failed_conversion_leaves_no_model_file(model_directory, cache):
    weights = model_directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(LMUnsupportedModelError, match="incomplete"):
        resolve_gguf_path(str(model_directory))
    assert not list(cache.rglob("*gguf*"))
    (model_directory / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(LMUnsupportedModelError, match="architecture is 'gpt2'"):
        resolve_gguf_path(str(model_directory))


@pytest.mark.parametrize(("suffix", "expected"), [("", "Q8_0"), (":Q8_0", "Q8_0"), (":q4_0", "Q4_0")])
def test_suffix_selects_the_quantization(suffix, expected, model_directory, cache):
    path = resolve_gguf_path(f"{model_directory}{suffix}")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {expected}
    assert resolve_gguf_path(f"{model_directory}{suffix}") == path
    with pytest.raises(LMUnsupportedModelError, match="converted only to Q8_0 or Q4_0"):
        resolve_gguf_path(f"{model_directory}:Q5_K_M")


def test_missing_shard_is_rejected(model_directory, cache):
    (model_directory / "model.safetensors").rename(model_directory / "first.safetensors")
    index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    (model_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LMUnsupportedModelError, match=r"second\.safetensors"):
        resolve_gguf_path(str(model_directory))


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves a repository in which the content of each file is its name."""

    files = ("m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf", *(f"m-F16-0000{i}-of-00002.gguf" for i in (1, 2)))
    files += ("mtp-m-Q8_0.gguf", "drafts/eagle3-m-Q4_K_M.gguf", "dflash-m-F16.gguf")

    def do_GET(self):
        body = self.path.rpartition("/")[2].encode()
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in self.files]
            body = json.dumps({"id": "acme/m", "sha": "a" * 40, "siblings": siblings}).encode()
        self.send_response(200 if "acme/m" in self.path else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *args):
        pass


@pytest.fixture
def resolve_from_hub(cache):
    """Yield a function that resolves model names against a mock hub, with no inherited Hugging Face variables."""
    base_env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        base_env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(cache / "huggingface")}
        base_env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

        def resolve_names(names, **env):
            code = f"for name in {names}: print_result(lambda: resolve_gguf_path(name).read_text())"
            return run_python(code, base_env, **env).stdout.splitlines()

        yield resolve_names
        server.shutdown()


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_download_succeeds_with_timeout_above_socket_limit(variable, resolve_from_hub):
    assert resolve_from_hub(["acme/m"], **{variable: "1500000000"}) == ["m-Q4_K_M.gguf"]


def test_hub_builds_are_selected_by_name_and_cached(resolve_from_hub, cache):
    names = ["acme/m", "acme/m:q8_0", "acme/m/m-Q8_0.gguf", "acme/m:F16", "acme/m:Q2_K", "acme/other"]
    online = resolve_from_hub(names)
    assert online[:4] == ["m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-Q8_0.gguf", "m-F16-00001-of-00002.gguf"]
    assert list(cache.rglob("m-F16-00002-of-00002.gguf"))
    assert "has no GGUF files for Q2_K" in online[4]
    assert online[5].startswith("LMUnsupportedModelError acme/other")
    offline = resolve_from_hub(names, HF_HUB_OFFLINE="1")
    assert offline[:4] == online[:4]
    assert offline[5].startswith("LMTransportError acme/other is not cached yet")


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "150000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_thread_count_respects_cgroup_quota(files, limited, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "CGROUP_DIRECTORY", tmp_path)
    unlimited = server._get_default_thread_count()
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert server._get_default_thread_count() == (1 if limited else unlimited)
