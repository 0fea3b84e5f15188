"""Settings: process-wide defaults, and scopes that override them for one task or thread."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError
from declaim.core.validation import require_int
from declaim.runtime.thread_context import (
    create_scope_variable,
    inherited_values,
    leave_ended_scopes,
    use_context_value,
)

if TYPE_CHECKING:
    from declaim.adapters.adapter import Adapter
    from declaim.lm.lm import LM
    from declaim.runtime.callbacks import BaseCallback


_UNSET: Any = object()
_BUILT_IN_DEFAULTS: dict[str, object] = {
    "lm": None,
    "adapter": None,
    "callbacks": (),
    "cache": False,
    "cache_storage": None,  # set by `configure_cache`
    "num_threads": None,
    "max_errors": None,
    "provide_traceback": False,
    "async_max_workers": None,
    "disable_history": False,
    "track_usage": True,  # usage is always tracked; DSPy programs pass it
}
_INTEGER_MINIMUMS = {"num_threads": 1, "max_errors": 0, "async_max_workers": 1}
# Keys that a caller expects to have an effect, so storing them as the user's own would hide a mistake.
_HINTS_BY_UNSUPPORTED_NAME = {
    **dict.fromkeys(
        ["model", "temperature", "max_tokens", "api_key", "api_base", "num_retries", "timeout"],
        "Pass it to LM, as in configure(lm=LM('provider/model', ...)).",
    ),
    "trace": "Use `with capture() as trace:`.",
    "usage_tracker": "Use `with track_usage() as tracker:`.",
    "send_stream": "Use streamify(program).",
    "stream_listeners": "Use streamify(program, stream_listeners=[...]).",
    "interpreter_factory": "A model's code always runs in the built-in sandbox.",
}

_defaults = dict(_BUILT_IN_DEFAULTS)
setting_overrides: ContextVar[dict[str, Any]] = create_scope_variable("declaim.overrides", {})

# The attempt numbers of the enclosing resampling scopes. They are part of the cache and de-duplication keys.
current_rollout: ContextVar[tuple[int, ...]] = create_scope_variable("declaim.rollout", ())


def get_setting(name: str) -> Any:
    """Return the value of the setting `name` in the current scope."""
    if inherited_values.get() is not None:  # checked here too, to save a function call in every other thread
        leave_ended_scopes()
    scope = setting_overrides.get()
    return scope[name] if name in scope else _defaults[name]


def get_all_settings() -> dict[str, Any]:
    """Return every setting of the current scope, including the user's own keys."""
    leave_ended_scopes()
    return {**_defaults, **setting_overrides.get()}


def get_run_defaults(options: object) -> dict[str, Any]:
    """Return the settings that replace the unset `num_threads`, `max_errors` and `provide_traceback` of `options`."""
    defaults = {name: get_setting(name) for name in ("num_threads", "max_errors") if getattr(options, name) is None}
    if get_setting("provide_traceback"):
        defaults["provide_traceback"] = True
    return defaults


def reset_settings() -> None:
    """Restore the process-wide defaults, and remove the user's own keys."""
    _defaults.update(_BUILT_IN_DEFAULTS)
    for name in _defaults.keys() - _BUILT_IN_DEFAULTS.keys():
        del _defaults[name]


def _validate_user_key(name: str) -> None:
    from difflib import get_close_matches

    if name in _HINTS_BY_UNSUPPORTED_NAME:
        raise ConfigurationError(f"{name!r} is not a setting. {_HINTS_BY_UNSUPPORTED_NAME[name]}")
    if matches := get_close_matches(name.lower(), _BUILT_IN_DEFAULTS, n=1, cutoff=0.8):
        raise ConfigurationError(f"Unknown setting {name!r}. Did you mean {matches[0]!r}?")
    if hasattr(Settings, name):
        raise ConfigurationError(f"{name!r} cannot be a setting, because it is a method of `settings`.")


def _validate_options(arguments: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in arguments.items() if value is not _UNSET}
    for name, value in options.items():
        if name not in _BUILT_IN_DEFAULTS:
            _validate_user_key(name)
        elif name in _INTEGER_MINIMUMS and value is not None:
            require_int(name, value, minimum=_INTEGER_MINIMUMS[name])
    lm = options.get("lm")
    adapter = options.get("adapter")
    if lm is not None and not hasattr(lm, "send"):
        raise ConfigurationError(f"lm must be an LM, got {type(lm).__name__}. Use lm=LM('provider/model').")
    if adapter is not None and (isinstance(adapter, type) or not hasattr(adapter, "parse")):
        raise ConfigurationError("adapter must be an instance, such as JSONAdapter() or ChatAdapter().")
    return options


def configure(
    *,
    lm: LM | None = _UNSET,
    adapter: Adapter | None = _UNSET,
    callbacks: Sequence[BaseCallback] = _UNSET,
    cache: bool = _UNSET,
    **options: object,
) -> None:
    """Set the process-wide default settings. May be called from any thread.

    Args:
        lm: The model of each predictor that sets none.
        adapter: The adapter of each predictor that sets none.
        callbacks: `BaseCallback` instances.
        cache: Whether an LM that does not set `cache` caches its replies.
        **options: `num_threads`, `max_errors` and `provide_traceback` are defaults for batches, evaluations and
            optimizers. `async_max_workers` limits the concurrent calls of each `asyncify` function. `disable_history`
            stops recording requests. Any other key is stored for your own code, unless it resembles a setting.
    """
    _defaults.update(
        _validate_options({"lm": lm, "adapter": adapter, "callbacks": callbacks, "cache": cache, **options})
    )


def context(
    *,
    lm: LM | None = _UNSET,
    adapter: Adapter | None = _UNSET,
    callbacks: Sequence[BaseCallback] = _UNSET,
    cache: bool = _UNSET,
    **options: object,
) -> AbstractContextManager[None]:
    """Override settings in a `with` block. Scopes nest, and propagate to asyncio tasks, threads and thread pools.

    Args:
        lm: The model of each predictor that sets none.
        adapter: The adapter of each predictor that sets none.
        callbacks: `BaseCallback` instances.
        cache: Whether an LM that does not set `cache` caches its replies.
        **options: The other settings of `configure`.
    """
    arguments = {"lm": lm, "adapter": adapter, "callbacks": callbacks, "cache": cache, **options}
    return _override_settings(_validate_options(arguments))


@contextmanager
def _override_settings(options: dict[str, Any]) -> Iterator[None]:
    leave_ended_scopes()
    with use_context_value(setting_overrides, {**setting_overrides.get(), **options}):
        yield


def use_resampling(attempt: int) -> AbstractContextManager[None]:
    """Resample the requests in a `with` block, with a seed derived from `attempt` and temperature 1 if supported."""
    return use_context_value(current_rollout, (*current_rollout.get(), attempt))


class Settings:
    """The settings of the current scope: `settings.lm`, `settings.adapter`, `settings.callbacks`, `settings.cache`."""

    __slots__ = ()
    configure = staticmethod(configure)
    context = staticmethod(context)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the setting `name`, or `default` if there is none."""
        return get_all_settings().get(name, default)

    def copy(self) -> dict[str, Any]:
        """Return the settings as a new dict."""
        return get_all_settings()

    def __contains__(self, name: object) -> bool:
        return name in get_all_settings()

    def __getitem__(self, name: str) -> Any:
        return get_setting(name)

    def __setitem__(self, name: str, value: object) -> None:
        _defaults.update(_validate_options({name: value}))

    __setattr__ = __setitem__  # DSPy programs assign a setting instead of calling `configure`

    def __getattr__(self, name: str) -> Any:
        try:
            return get_setting(name)
        except KeyError:
            raise AttributeError(f"Unknown setting {name!r}. Expected one of: {', '.join(self.copy())}.") from None

    def __repr__(self) -> str:
        # The user's own keys are omitted, because their values may be credentials.
        return f"Settings({', '.join(f'{name}={get_setting(name)!r}' for name in _BUILT_IN_DEFAULTS)})"


settings = Settings()
