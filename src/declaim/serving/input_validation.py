"""Validation of client inputs during a run: attribution of input errors, and the media URL policy."""

from collections.abc import Awaitable, Callable, Mapping

from pydantic import JsonValue

from declaim.core.errors import FieldFailure, InputError
from declaim.runtime.calls import Call, Observer


class MediaUrlError(InputError):
    """A client passed media as a URL, which the model's host would fetch."""


class InputErrorTracker(Observer):
    """Records a predictor's validation failures on values that the client sent. Any other value may be private."""

    def __init__(self, arguments: Mapping[str, object]) -> None:
        self._arguments = arguments
        self._last_error: InputError | None = None
        self._client_failures: list[FieldFailure] = []

    def call_ended(self, call: Call) -> None:
        if not (isinstance(call.error, InputError) and getattr(call.owner, "is_predictor", False)):
            return
        name_by_id = {id(value): name for name, value in self._arguments.items()}
        name_by_field = {
            field: name_by_id[id(value)] for field, value in call.inputs.items() if id(value) in name_by_id
        }
        # Two arguments can be the same object, so prefer the one with the field's own name.
        for name, value in self._arguments.items():
            if name in call.inputs and call.inputs[name] is value:
                name_by_field[name] = name
        self._last_error = call.error
        self._client_failures = [
            FieldFailure(name_by_field[field], name_by_field[field] + path.removeprefix(field), reason)
            for field, path, reason in call.error.failures
            if field in name_by_field
        ]

    def get_client_failures(self, error: Exception) -> list[FieldFailure]:
        """Return the failures of `error` that the client's inputs caused."""
        if isinstance(error, MediaUrlError):
            return list(error.failures)
        return self._client_failures if error is self._last_error else []


class MediaUrlInterceptor:
    """Rejects a model request with a media URL from `body`: the model's host would fetch it from its own network."""

    def __init__(self, body: Mapping[str, JsonValue]) -> None:
        self.field_by_url: dict[str, str] = {}
        for name, root in body.items():
            stack = [root]
            while stack:
                value = stack.pop()
                if isinstance(value, list):
                    stack += value
                elif isinstance(value, dict):
                    stack += value.values()
                    url = value.get("url")
                    if isinstance(url, str):
                        self.field_by_url[url] = name

    async def intercept_call[T](self, call: Call, live: Callable[[], Awaitable[T]]) -> T:
        if call.kind == "lm":
            for message in call.inputs.messages:
                content = message.get("content")
                if isinstance(content, list):
                    self._reject_client_urls(content)
        return await live()

    def _reject_client_urls(self, parts: list[dict[str, str]]) -> None:
        for part in parts:
            if "url" in part and part["url"] in self.field_by_url:
                name = self.field_by_url[part["url"]]
                failure = FieldFailure(name, name, "media URLs are disabled; send base64 `data` or a data URI")
                raise MediaUrlError(str(failure), failures=[failure])
