#!/usr/bin/env bash
# Run a command while a real PostgreSQL server is running: .ci/postgres.sh pytest tests/serving
# The command receives the server's URL in DECLAIM_TEST_POSTGRES_URL. The server listens on loopback, requires a random
# password, and keeps its data in a temporary directory.
#
#   DECLAIM_TEST_POSTGRES_HOME  the installation directory (default: ~/.cache/declaim-ci/postgresql)
#   PYTHON                      any Python interpreter (default: the checkout's .venv)

# A subshell, so that sourcing this file does not change the caller's options and traps.
(
    set -euo pipefail
    exit_with_error() {
        echo "postgres.sh: $*" >&2
        exit 1
    }
    [ $# -gt 0 ] || exit_with_error "expected a command, such as: .ci/postgres.sh pytest"

    python=${PYTHON:-$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python}
    installation=${DECLAIM_TEST_POSTGRES_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/declaim-ci/postgresql}
    port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    password=$("$python" -c 'import secrets; print(secrets.token_hex(16))')
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    echo "$password" >"$scratch/password"

    # PostgreSQL does not run as root, and another user cannot read root's home directory.
    as_server_user=(env -i -C "$scratch")
    if [ "$(id -u)" = 0 ]; then
        installation=${DECLAIM_TEST_POSTGRES_HOME:-/var/cache/declaim-ci/postgresql}
        chown -R nobody "$scratch"
        as_server_user=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups "${as_server_user[@]}")
    fi
    if [ ! -x "$installation/bin/postgres" ]; then
        command -v micromamba >/dev/null || exit_with_error "micromamba is required to install PostgreSQL, and is not on PATH"
        (umask 022 && micromamba create --yes --quiet --prefix "$installation" --override-channels -c conda-forge postgresql >&2)
    fi

    "${as_server_user[@]}" "$installation/bin/initdb" --pgdata data --username declaim --pwfile password \
        --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync >"$scratch/log" 2>&1 ||
        exit_with_error "initdb failed: $(tail -n 20 "$scratch/log")"
    "${as_server_user[@]}" "$installation/bin/postgres" -D data -h 127.0.0.1 -p "$port" -k '' >"$scratch/log" 2>&1 &
    server=$!
    trap 'kill -INT "$server" 2>/dev/null && wait "$server" || true; rm -rf "$scratch"' EXIT

    until "$installation/bin/pg_isready" --quiet --host 127.0.0.1 --port "$port"; do
        kill -0 "$server" 2>/dev/null || exit_with_error "the server exited during startup: $(tail -n 20 "$scratch/log")"
        [ $((attempts = ${attempts:-0} + 1)) -lt 600 ] || exit_with_error "the server was not ready in two minutes: $(tail -n 20 "$scratch/log")"
        sleep 0.2
    done

    DECLAIM_TEST_POSTGRES_URL="postgresql://declaim:$password@127.0.0.1:$port/postgres" "$@"
)
