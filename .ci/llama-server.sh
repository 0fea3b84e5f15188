#!/usr/bin/env bash
# Run a command while a real llama-server is running: .ci/llama-server.sh pytest tests/lm
# The command receives the server's OpenAI-style base URL (ending in /v1) in DECLAIM_TEST_LLAMA_SERVER.
#
#   DECLAIM_TEST_LLAMA_MODEL    the model name without the "local/" prefix (default: SmolLM2-135M-Instruct)
#   DECLAIM_TEST_LLAMA_CONTEXT  context size in tokens (default: 4096)
#   DECLAIM_TEST_LLAMA_HOME     the llama.cpp installation directory (default: ~/.cache/declaim-ci/llama.cpp)
#   DECLAIM_LOCAL_THREADS       threads (default: the cores available)
#   PYTHON                      an interpreter with declaim[local] (default: the checkout's .venv)

# A subshell, so that sourcing this file does not change the caller's options and traps.
(
    set -euo pipefail
    exit_with_error() {
        echo "llama-server.sh: $*" >&2
        exit 1
    }
    [ $# -gt 0 ] || exit_with_error "expected a command, such as: .ci/llama-server.sh pytest"

    python=${PYTHON:-$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python}
    home=${DECLAIM_TEST_LLAMA_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/declaim-ci/llama.cpp}
    if [ ! -x "$home/bin/llama-server" ]; then
        command -v micromamba >/dev/null || exit_with_error "micromamba is required to install llama.cpp, and is not on PATH"
        build=llama.cpp
        [ "$(uname)" != Linux ] || build='llama.cpp=*=cpu*' # the CUDA builds are gigabytes
        micromamba create --yes --quiet --prefix "$home" --override-channels -c conda-forge "$build" >&2
    fi

    model=$("$python" -c 'import sys; from declaim.lm.local.download import resolve_gguf_path; print(resolve_gguf_path(sys.argv[1]))' \
        "${DECLAIM_TEST_LLAMA_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}")
    port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    log=$(mktemp)

    OMP_WAIT_POLICY=PASSIVE "$home/bin/llama-server" --model "$model" --host 127.0.0.1 --port "$port" \
        --ctx-size "${DECLAIM_TEST_LLAMA_CONTEXT:-4096}" --parallel 1 --cache-ram 1024 --jinja --no-webui \
        --threads "${DECLAIM_LOCAL_THREADS:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}" >"$log" 2>&1 &
    server=$!
    trap 'kill "$server" 2>/dev/null && wait "$server" || true; rm -f "$log"' EXIT

    until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/health"; do
        kill -0 "$server" 2>/dev/null || exit_with_error "the server exited during startup: $(tail -n 20 "$log")"
        [ $((attempts = ${attempts:-0} + 1)) -lt 600 ] || exit_with_error "the server was not ready in two minutes: $(tail -n 20 "$log")"
        sleep 0.2
    done

    DECLAIM_TEST_LLAMA_SERVER="http://127.0.0.1:$port/v1" "$@"
)
