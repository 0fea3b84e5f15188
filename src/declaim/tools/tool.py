"""A function that a model may call."""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Self

from pydantic_core import CoreSchema, core_schema

from declaim.core.errors import ConfigurationError, SignatureError
from declaim.core.messages import JsonObject, ToolSpec
from declaim.core.metadata import ToolResult
from declaim.core.validation import require_int, require_positive
from declaim.runtime.calls import Call
from declaim.runtime.sync_bridge import call_user_function, run_sync
from declaim.signatures.signature import SignatureMeta
from declaim.tools.approval import PendingCall, StrictApprover, current_approver, request_approval
from declaim.tools.introspection import find_parameter_source, get_function_name, get_tool_signature, parse_docstring
from declaim.tools.parameters import ToolParameters, build_from_function, build_from_schema
from declaim.tools.result_formatting import MAX_RESULT_CHARS, make_tool_result

if TYPE_CHECKING:
    from mcp import Client, ClientSession, types

    from declaim.tools.runner import ToolRunner

MAX_NAME_CHARS = 64


class UnknownOutcomeError(Exception):
    """A tool sent a request and lost the response, so the call may have taken effect."""


class Tool:
    """A sync or async function, with the name, description and argument schema that are sent to a model.

    Args:
        func: The function. Without it the tool is only a definition: an agent suspends on a call to it, and the
            caller supplies the result.
        name: The tool's name. Defaults to the function's name. Characters outside `A-Za-z0-9_-` become `_`.
        desc: The tool's description. Defaults to the function's docstring.
        args: The JSON Schema of each argument, by name. Defaults to schemas of the function's annotations.
        arg_types: Python types that override the annotations, by argument name.
        arg_desc: Descriptions that override those in the docstring, by argument name.
        timeout: The time limit of each call in seconds, after which its outcome is reported to the model as
            unknown. None disables it.
        max_result_chars: The maximum number of characters of a result that the model receives. None disables it.
        needs_approval: Whether each call requires approval. See `approving` and `Suspended`.
        repeatable: Whether identical calls can return different results, as a clock does. They then run normally,
            and are not reported as repeats.
        stop: Whether a call ends the loop. The function does not run, and the arguments become the outputs.
    """

    is_destructive = False  # Set from the annotations of an MCP tool.

    def __init__(
        self,
        func: Callable[..., object] | None = None,
        name: str | None = None,
        desc: str | None = None,
        args: Mapping[str, JsonObject] | None = None,
        arg_types: Mapping[str, object] | None = None,
        arg_desc: Mapping[str, str] | None = None,
        *,
        timeout: float | None = 60.0,
        max_result_chars: int | None = MAX_RESULT_CHARS,
        needs_approval: bool = False,
        repeatable: bool = False,
        stop: bool = False,
    ) -> None:
        if isinstance(func, Tool):
            raise SignatureError(f"{func.name!r} is already a Tool. To change its options, use tool.copy(...).")
        if func is not None and not callable(func):
            raise SignatureError(f"A tool must be callable, got the {type(func).__name__} {func!r}.")
        if not name:
            if func is None:
                raise SignatureError("Tool requires func, or name if it is only a definition.")
            name = get_function_name(func)
        self.func: Callable[..., Any] | None = func
        self.given_name = name
        self.name: str = _normalize_name(name)
        summary, documented_args = ("", {}) if func is None else parse_docstring(func)
        self.desc = summary if desc is None else desc
        self.timeout = timeout
        self.max_result_chars = max_result_chars
        self.needs_approval = needs_approval
        self.repeatable = repeatable
        self.stop = stop
        self._validate_options()
        self.parameters = self._build_parameters(args, arg_types or {}, {**documented_args, **(arg_desc or {})})
        unknown_names = {*(arg_types or ()), *(arg_desc or ())} - set(self.parameters.validator.fields)
        if unknown_names:
            raise SignatureError(
                f"Tool {self.name!r} has no argument {min(unknown_names)!r}. Its arguments are: {list(self.args)}."
            )

    @classmethod
    def from_spec(cls, spec: Mapping[str, Any], func: Callable[..., object] | None = None) -> Self:
        """Create a tool from a definition.

        Args:
            spec: A mapping with `name`, `description` and `parameters`, the JSON Schema of an object.
            func: The function to run. Without it, an agent suspends on each call.
        """
        if "name" not in spec:
            raise SignatureError(
                f"A tool definition must have a name, description and parameters, got the keys {list(spec)}."
            )
        tool = cls(func, spec["name"], spec.get("description") or "", args={})
        tool.parameters = build_from_schema(tool.name, spec.get("parameters") or {}, {}, {})
        return tool

    @staticmethod
    def from_mcp_tool(session: Client | ClientSession, tool: types.Tool) -> Tool:
        """Create a tool that calls an MCP server. Call this on the session's event loop.

        Args:
            session: An open `mcp.Client` or `mcp.ClientSession`.
            tool: One of the tools that the session lists.
        """
        from declaim.tools.mcp import create_mcp_tool

        return create_mcp_tool(session, tool)

    @property
    def args(self) -> dict[str, JsonObject]:
        """The JSON Schema of each argument, by name."""
        return dict(self.parameters.schemas_by_name)

    @property
    def arg_types(self) -> dict[str, Any]:
        """The Python type of each argument, by name."""
        return {name: field.annotation for name, field in self.parameters.validator.fields.items()}

    @property
    def arg_desc(self) -> dict[str, str]:
        """The description of each argument that has one, by name."""
        schemas = self.parameters.schema["properties"]
        return {name: schema["description"] for name, schema in schemas.items() if "description" in schema}

    @property
    def has_kwargs(self) -> bool:
        """Whether the tool also accepts arguments that `args` does not list."""
        return self.parameters.allows_extra

    def copy(self, **changes: object) -> Self:
        """Return a copy with the same parameters and some other attributes.

        Args:
            **changes: New values for `func`, `name`, `desc` or the keyword-only options.
        """
        allowed = ("func", "name", "desc", "timeout", "max_result_chars", "needs_approval", "repeatable", "stop")
        unknown_names = set(changes) - set(allowed)
        if unknown_names:
            raise ConfigurationError(
                f"Tool.copy cannot change {min(unknown_names)!r}. Expected one of: {', '.join(allowed)}."
            )
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        if "name" in changes:
            copy.given_name = copy.name
        copy.name = _normalize_name(copy.name)
        copy._validate_options()
        return copy

    def spec(self, descriptions: Mapping[str, str]) -> ToolSpec:
        """Return the definition that is sent to a model.

        Args:
            descriptions: Overrides of `desc`, by tool name.
        """
        description = descriptions.get(self.name, self.desc)
        return {"name": self.name, "description": description, "parameters": self.parameters.schema}

    def is_approval_required(self) -> bool:
        """Return whether a call needs approval in the current scope."""
        return self.needs_approval or (self.is_destructive and isinstance(current_approver.get(), StrictApprover))

    def walk(self) -> Iterator[Tool]:
        """Yield this tool, then the tools that a model can call through it."""
        yield self

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Validate the arguments and call the function. Its exceptions propagate, and no timeout applies."""
        return run_sync(self.acall(*args, **kwargs))

    async def acall(self, /, *args: object, **kwargs: object) -> Any:
        """Validate the arguments and call the function from async code.

        Args:
            *args: The function's positional arguments.
            **kwargs: The function's keyword arguments.
        """
        if self.func is None:
            raise ConfigurationError(f"Tool {self.name!r} is only a definition, so it cannot be called.")
        names = list(self.parameters.validator.fields)
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            raise TypeError(f"Tool {self.name!r} takes ({', '.join(names)}), each once.")
        values, data = self.parameters.validate_arguments({**dict(zip(names, args, strict=False)), **kwargs})
        if self.is_approval_required():
            pending = PendingCall(id="", name=self.name, arguments=data, needs="approval")
            decision = await request_approval(pending, self.parameters.validate_arguments)
            if decision is None:
                raise ConfigurationError(f"Tool {self.name!r} requires approval. Call it inside `with approving(...)`.")
            if not decision.approved:
                reason = f": {decision.reason}" if decision.reason else "."
                raise ConfigurationError(f"Tool {self.name!r} requires approval, which was denied{reason}")
            if decision.arguments is not None:
                values, data = self.parameters.validate_arguments(dict(decision.arguments))
        with Call("tool", self, data) as call:
            call.output = await call.run_with_interceptors(lambda: self._call_function(call.id, values, data))
        return call.output.value

    async def perform(self, call_id: str, values: dict[str, Any], data: JsonObject, runner: ToolRunner) -> ToolResult:
        """Run one validated and approved call.

        Args:
            call_id: The id of the call.
            values: The arguments, as values of their declared types.
            data: The arguments, as JSON data.
            runner: The runner of the current episode.
        """
        return await self._call_function(call_id, values, data)

    async def _call_function(self, call_id: str, values: dict[str, object], data: JsonObject) -> ToolResult:
        assert self.func is not None
        kwargs = dict(values)
        args = [kwargs.pop(parameter.name, parameter.default) for parameter in self._positional_only]
        value = await call_user_function(partial(self.func, *args, **kwargs))
        if isinstance(value, Iterator | AsyncIterator):  # It can be consumed only once, and that runs the tool's body.
            value = await _consume_iterator(value, self.max_result_chars)
        return make_tool_result(call_id, self.name, data, value, self.max_result_chars)

    def _build_parameters(
        self, args: Mapping[str, JsonObject] | None, arg_types: Mapping[str, object], descriptions: Mapping[str, str]
    ) -> ToolParameters:
        parameters = list(get_tool_signature(self.name, self.func).parameters.values()) if self.func else []
        # Without annotations, because an unresolved forward reference cannot be pickled.
        self._positional_only = [
            parameter.replace(annotation=parameter.empty)
            for parameter in parameters
            if parameter.kind is parameter.POSITIONAL_ONLY
        ]
        if args is None and self.func:
            source = find_parameter_source(self.func)
            if not isinstance(source, SignatureMeta):
                return build_from_function(self.name, source, arg_types, descriptions)
            fields = [
                replace(
                    field, annotation=arg_types.get(name, field.annotation), desc=descriptions.get(name, field.desc)
                )
                for name, field in source.input_fields.items()
            ]
            return ToolParameters(self.name, fields)
        args = args or {}
        optional = {parameter.name for parameter in parameters if parameter.default is not parameter.empty}
        optional |= {name for name, schema in args.items() if isinstance(schema, dict) and "default" in schema}
        required = [name for name in args if name not in optional]
        schema = {"properties": args, "required": required, "additionalProperties": False}
        return build_from_schema(self.name, schema, arg_types, descriptions)

    def _validate_options(self) -> None:
        if self.timeout is not None:
            require_positive(f"timeout of tool {self.name!r}", self.timeout)
        if self.max_result_chars is not None:
            require_int(f"max_result_chars of tool {self.name!r}", self.max_result_chars)
        if not isinstance(self.needs_approval, bool):
            raise ConfigurationError(
                f"needs_approval of tool {self.name!r} must be True or False, got {self.needs_approval!r}. "
                "To decide for each call, use `approving`."
            )
        if self.stop and self.needs_approval:
            raise ConfigurationError(f"Tool {self.name!r} has stop=True, so it never runs. Remove needs_approval.")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        """Let a tool be an input of a signature, which the prompt shows as its `spec`."""
        return core_schema.json_or_python_schema(
            core_schema.dict_schema(),
            core_schema.is_instance_schema(cls),
            serialization=core_schema.plain_serializer_function_ser_schema(methodcaller("spec", {})),
        )

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # Copying a bound method would copy its instance, including any open connections.

    def __repr__(self) -> str:
        return f"Tool(name={self.name!r}, desc={self.desc!r}, args={self.args!r})"


async def _consume_iterator(iterator: Iterator[object] | AsyncIterator[object], max_items: int | None) -> list[object]:
    """Collect up to `max_items` items of a possibly infinite iterator, followed by a notice if there are more."""
    read_count = None if max_items is None else max_items + 1
    items: list[object]
    if isinstance(iterator, Iterator):
        items = await call_user_function(list, islice(iterator, read_count))
    else:
        items = await call_user_function(_collect_async_items, iterator, read_count)
    if len(items) == read_count:
        items[-1] = f"[Cut off: these are the first {max_items:,} items.]"
    return items


async def _collect_async_items(iterator: AsyncIterator[object], max_items: int | None) -> list[object]:
    items = []
    async for item in iterator:
        items.append(item)
        if len(items) == max_items:
            break
    return items


def is_valid_name(name: str) -> bool:
    """Return whether every provider accepts `name` as the name of a tool."""
    return len(name) <= MAX_NAME_CHARS and re.fullmatch(r"[A-Za-z0-9_-]+", name) is not None


def _normalize_name(name: str) -> str:
    # This is the strictest rule among the providers.
    normalized = re.sub(r"[^A-Za-z0-9_-]+", "_", name.strip("<>"))
    if len(normalized) > MAX_NAME_CHARS or not normalized.strip("_-"):
        raise SignatureError(
            f"{name!r} is not a valid tool name. Pass name= with 1 to {MAX_NAME_CHARS} of A-Z, a-z, 0-9, _ and -."
        )
    return normalized
