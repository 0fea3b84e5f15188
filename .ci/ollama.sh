#!/usr/bin/env bash
# Run a command while a real Ollama server is running: .ci/ollama.sh pytest tests/lm/wire/test_ollama_server.py
# The command receives the server's URL in DECLAIM_TEST_OLLAMA_SERVER. The server has one model, "smol", which is
# SmolLM2-135M-Instruct. It listens on loopback, has its cloud features disabled, and uses a temporary HOME.
#
#   DECLAIM_TEST_OLLAMA_HOME  the Ollama installation directory (default: ~/.cache/declaim-ci/ollama)
#   DECLAIM_LOCAL_THREADS     threads (default: the cores available)
#   PYTHON                    an interpreter with declaim[local] (default: the checkout's .venv)

# A subshell, so that sourcing this file does not change the caller's options and traps.
(
    set -euo pipefail
    exit_with_error() {
        echo "ollama.sh: $*" >&2
        exit 1
    }
    [ $# -gt 0 ] || exit_with_error "expected a command, such as: .ci/ollama.sh pytest"

    python=${PYTHON:-$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python}
    installation=${DECLAIM_TEST_OLLAMA_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/declaim-ci/ollama}
    if [ ! -x "$installation/bin/ollama" ]; then
        command -v micromamba >/dev/null || exit_with_error "micromamba is required to install Ollama, and is not on PATH"
        build=ollama
        [ "$(uname)" != Linux ] || build='ollama=*=cpu*' # the CUDA builds are gigabytes
        micromamba create --yes --quiet --prefix "$installation" --override-channels -c conda-forge "$build" >&2
    fi

    model=$("$python" -c 'from declaim.lm.local.download import resolve_gguf_path; print(resolve_gguf_path("HuggingFaceTB/SmolLM2-135M-Instruct"))')
    port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    scratch=$(mktemp -d)
    # An empty environment, so that the caller's OLLAMA_* and proxy variables do not apply.
    ollama=(env -i "HOME=$scratch" "OLLAMA_HOST=127.0.0.1:$port" OLLAMA_NO_CLOUD=1 OMP_WAIT_POLICY=PASSIVE
        "$installation/bin/ollama")

    "${ollama[@]}" serve >"$scratch/log" 2>&1 &
    server=$!
    trap 'kill "$server" 2>/dev/null && wait "$server" || true; rm -rf "$scratch"' EXIT

    until curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/api/version"; do
        kill -0 "$server" 2>/dev/null || exit_with_error "the server exited during startup: $(tail -n 20 "$scratch/log")"
        [ $((attempts = ${attempts:-0} + 1)) -lt 600 ] || exit_with_error "the server was not ready in two minutes: $(tail -n 20 "$scratch/log")"
        sleep 0.2
    done

    # Ollama accepts tools only if the template renders them.
    cat >"$scratch/Modelfile" <<MODELFILE
FROM "$model"
PARAMETER num_thread ${DECLAIM_LOCAL_THREADS:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}
TEMPLATE """{{ if .Tools }}<|im_start|>system
Tools: {{ .Tools }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
MODELFILE
    "${ollama[@]}" create smol --file "$scratch/Modelfile" >"$scratch/import.log" 2>&1 ||
        exit_with_error "the model import failed: $(tail -n 5 "$scratch/import.log")"

    DECLAIM_TEST_OLLAMA_SERVER="http://127.0.0.1:$port" "$@"
)
