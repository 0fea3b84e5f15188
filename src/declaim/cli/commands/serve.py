"""`declaim serve`."""

import os
from argparse import Namespace

from declaim.cli.arguments import TOKEN_VARIABLE, UsageError
from declaim.cli.loading import load_program, read_secret
from declaim.core.errors import LMNotConfiguredError
from declaim.core.optional_dependencies import require_extra
from declaim.modules.traversal import named_predictors
from declaim.runtime.settings import get_setting

with require_extra("serve", "Serving"):
    from declaim.serving.auth import is_loopback
    from declaim.serving.server import serve

_LIMIT_OPTIONS = ("max_concurrency", "max_body_bytes", "approval_timeout", "conversation_timeout")


def run_command(options: Namespace) -> int:
    """Serve the program until the process is stopped, and return the exit code."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if options.token_env:
        token = read_secret(options.token_env)
    if not (token or is_loopback(options.host)):
        raise UsageError(f"--host {options.host} is not loopback, so it requires a bearer token. Set {TOKEN_VARIABLE}.")
    program = load_program(options)
    if not all(predictor.lm or get_setting("lm") for _, predictor in named_predictors(program)):
        raise LMNotConfiguredError
    limits = {name: getattr(options, name) for name in _LIMIT_OPTIONS if getattr(options, name)}
    serve(
        program,
        host=options.host,
        port=options.port,
        token=token,
        allowed_hosts=options.allow_host,
        allowed_origins=options.allow_origin,
        streamed=options.streamed,
        workers=options.workers,
        store=options.store,
        conversations=options.conversations,
        access_log=options.access_log,
        trace_directory=options.trace_dir,
        otel=options.otel,
        **limits,
    )
    return 0
