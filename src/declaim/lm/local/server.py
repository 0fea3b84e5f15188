"""Import llama.cpp, and configure and start its in-process server."""

import os
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from declaim.core.errors import ConfigurationError, LMUnsupportedModelError
from declaim.core.optional_dependencies import require_extra

PROMPT_CACHE_MIB = 1024
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
BATCH_TOKENS = 256  # also the number of prompt tokens processed between cancellation checks


def import_runtime() -> ModuleType:
    """Import and return `xllamacpp`, or raise an error that names the missing dependency."""
    # libgomp reads this variable when it is loaded. Its default, busy-waiting, is very slow on shared cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with require_extra("local", "The embedded model"):
        try:
            import xllamacpp
        except ImportError as error:
            if "libgomp" not in str(error):
                raise
            raise ConfigurationError(
                "The embedded model requires the OpenMP library libgomp.so.1. "
                "Install it with: apt-get install libgomp1 (Debian, Ubuntu) or dnf install libgomp (Fedora)."
            ) from error
    runtime: ModuleType = xllamacpp
    return runtime


def read_int_variable(name: str, default: int) -> int:
    """Return the positive integer in the environment variable `name`, or `default` if it is unset."""
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or not 0 < int(value) < 2**31:
        raise ConfigurationError(f"{name} must be an integer >= 1 and < 2**31, got {value!r}.")
    return int(value)


def _read_cpu_quota() -> int | None:
    """Return the cgroup's CPU quota in cores, rounded down. Additional threads would mostly be throttled."""
    for filenames in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError, ValueError):  # an unlimited quota is "max" in v2 and -1 in v1
            values = [value for name in filenames for value in (CGROUP_DIRECTORY / name).read_text().split()]
            quota, period = map(int, values)
            if quota > 0:
                return max(quota // period, 1)
    return None


def _get_default_thread_count() -> int:
    import psutil

    usable_cpus = os.process_cpu_count() or 1
    physical_cores = psutil.cpu_count(logical=False) or usable_cpus
    # Except on very small machines, a second thread on a physical core reduces throughput.
    return min(usable_cpus, _read_cpu_quota() or usable_cpus, max(physical_cores, 2))


def build_server_params(model_path: Path, api_key: str) -> Any:
    """Return the settings of a server for `model_path` that accepts only requests with `api_key`."""
    params = import_runtime().CommonParams()
    params.model.path = str(model_path)
    thread_count = read_int_variable("DECLAIM_LOCAL_THREADS", _get_default_thread_count())
    params.cpuparams.n_threads = thread_count
    params.cpuparams_batch.n_threads = thread_count
    params.n_batch = BATCH_TOKENS
    params.n_ubatch = BATCH_TOKENS
    params.n_parallel = 1
    params.cache_ram_mib = PROMPT_CACHE_MIB
    params.prefill_assistant = False
    params.warmup = False
    params.fit_params = False
    params.verbosity = 0
    # The binding always listens on a port, so access is restricted to loopback and a random key.
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [api_key]
    params.cors_origins = "localhost"
    params.cors_credentials = False
    params.ui = False
    params.endpoint_slots = False
    params.n_threads_http = 1
    params.offline = True
    return params


def start_server(params: Any) -> Any:
    """Load the model of `params`, and return its `xllamacpp.Server`."""
    try:
        return import_runtime().Server(params)
    except RuntimeError as error:
        raise _make_load_error(Path(params.model.path)) from error


def _make_load_error(model_path: Path) -> LMUnsupportedModelError:
    """Return the error for a `model_path` that llama.cpp could not load."""
    with model_path.open("rb") as file:
        header = file.read(4096)
    if not header.startswith(b"GGUF"):
        return LMUnsupportedModelError(f"{model_path} is not a GGUF file: it starts with {header[:24]!r}.")
    match = re.search(rb"general\.architecture.{12}([\w.-]+)", header, re.S)
    architecture = match[1].decode() if match else "unknown"
    return LMUnsupportedModelError(
        f"llama.cpp could not load {model_path} (architecture {architecture!r}). The file may be truncated or too "
        "large for memory, or its architecture may require: pip install --upgrade xllamacpp"
    )
