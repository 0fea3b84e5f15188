"""User-defined hooks on module, LM and tool calls, and usage tracking."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from declaim.core.example import get_token_counts
from declaim.core.usage import Usage
from declaim.runtime.calls import Call, Observer, use_observer
from declaim.runtime.settings import get_setting


class BaseCallback(Observer):
    """Base class of callbacks. Override any `on_*` hook, and pass an instance to `configure(callbacks=[...])`.

    `context(callbacks=[...])` also accepts it. An exception in a hook is logged, and the call continues.
    """

    def on_module_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of a module call.

        Args:
            call_id: The unique ID of the call.
            instance: The `Module`.
            inputs: The arguments, by parameter name.
        """

    def on_module_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of a module call.

        Args:
            call_id: The ID that was passed to `on_module_start`.
            outputs: The module's return value, or None if the call failed.
            exception: The exception that the call raised, if any.
        """

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of an LM call.

        Args:
            call_id: The unique ID of the call.
            instance: The `LM`.
            inputs: The request's `messages` and its options.
        """

    def on_lm_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of an LM call.

        Args:
            call_id: The ID that was passed to `on_lm_start`.
            outputs: A list with the text of each choice, or None if the call failed.
            exception: The exception that the call raised, if any.
        """

    def on_tool_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of a tool call.

        Args:
            call_id: The unique ID of the call.
            instance: The `Tool`.
            inputs: The arguments as JSON data, by parameter name.
        """

    def on_tool_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of a tool call.

        Args:
            call_id: The ID that was passed to `on_tool_start`.
            outputs: The tool's return value, or None if the call failed.
            exception: The exception that the call raised, if any.
        """

    def on_adapter_format_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of the rendering of a call's messages.

        Args:
            call_id: The unique ID of the step.
            instance: The `Adapter`.
            inputs: The `signature` and the `inputs`.
        """

    def on_adapter_format_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of the rendering of a call's messages.

        Args:
            call_id: The ID that was passed to `on_adapter_format_start`.
            outputs: The messages, or None if the step failed.
            exception: The exception that the step raised, if any.
        """

    def on_adapter_parse_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of the parsing of a reply.

        Args:
            call_id: The unique ID of the step.
            instance: The `Adapter`.
            inputs: The `signature`, and the reply's text as `completion`.
        """

    def on_adapter_parse_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of the parsing of a reply.

        Args:
            call_id: The ID that was passed to `on_adapter_parse_start`.
            outputs: The parsed fields, by name, or None if the step failed.
            exception: The exception that the step raised, if any.
        """

    def on_evaluate_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of an evaluation.

        Args:
            call_id: The unique ID of the step.
            instance: The `Evaluate`.
            inputs: The `program`, `metric` and `devset`.
        """

    def on_evaluate_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of an evaluation.

        Args:
            call_id: The ID that was passed to `on_evaluate_start`.
            outputs: The `EvaluationResult`, or None if the step failed.
            exception: The exception that the step raised, if any.
        """

    def on_compile_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Handle the start of an optimizer's search.

        Args:
            call_id: The unique ID of the step.
            instance: The optimizer.
            inputs: The `student`, `trainset` and `valset`.
        """

    def on_compile_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Handle the end of an optimizer's search.

        Args:
            call_id: The ID that was passed to `on_compile_start`.
            outputs: The optimized program, or None if the step failed.
            exception: The exception that the step raised, if any.
        """

    def call_started(self, call: Call) -> None:
        self._call_hook(f"on_{call.kind}_start", call.id, call.owner, call.get_named_inputs())

    def call_ended(self, call: Call) -> None:
        self._call_hook(f"on_{call.kind}_end", call.id, call.get_plain_output(), call.error)

    def _call_hook(self, hook: str, *arguments: object) -> None:
        try:
            getattr(self, hook)(*arguments)
        except Exception:
            logging.getLogger("declaim").exception("%s.%s failed", type(self).__name__, hook)


class CallbackStep:
    """Notifies the callbacks of a step that is not a call. Use it as a context manager, and set `output` inside."""

    def __init__(self, event: str, instance: object, inputs: dict[str, Any]) -> None:
        self.output: object = None
        self._event = event
        self._id = os.urandom(8).hex()
        self._arguments = (instance, inputs)
        self._callbacks = [callback for callback in get_setting("callbacks") if isinstance(callback, BaseCallback)]

    def __enter__(self) -> Self:
        for callback in self._callbacks:
            callback._call_hook(f"on_{self._event}_start", self._id, *self._arguments)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for callback in self._callbacks:
            callback._call_hook(f"on_{self._event}_end", self._id, self.output, error)


class UsageTracker(Observer):
    """Sums the usage of the LM calls in its scope, by model."""

    def __init__(self) -> None:
        self.usage_by_model: dict[str, Usage] = {}
        self._lock = threading.Lock()

    def call_ended(self, call: Call) -> None:
        if call.kind == "lm":
            with self._lock:
                for model, usage in call.usage.items():
                    self.usage_by_model[model] = self.usage_by_model.get(model, Usage()) + usage

    def get_total_tokens(self) -> dict[str, dict[str, int]]:
        """Return the token counts by model, in the format of `Prediction.get_lm_usage()`."""
        with self._lock:
            return get_token_counts(self.usage_by_model)


@contextmanager
def track_usage() -> Iterator[UsageTracker]:
    """Sum the usage of the requests in a `with` block. The tracker has `usage_by_model` and `get_total_tokens()`."""
    tracker = UsageTracker()
    with use_observer(tracker):
        yield tracker
