"""`ToolCalls`: an output type for programs that run a model's tool calls themselves."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, model_validator

from declaim.core.errors import InputError
from declaim.tools.tool import Tool


class RequestedToolCall(BaseModel):
    name: str
    args: dict[str, Any]

    def execute(self, functions: Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]]) -> Any:
        """Validate `args`, call the tool named `name`, and return its result.

        Args:
            functions: The tools or functions that the model may call, as a list or by name.
        """
        if isinstance(functions, Mapping):
            tools = {name: _convert_to_tool(function) for name, function in functions.items()}
        else:
            tools = {tool.name: tool for tool in map(_convert_to_tool, functions)}
        if self.name not in tools:
            raise InputError(f"The model called {self.name!r}, but the tools are: {', '.join(tools)}.")
        return tools[self.name](**self.args)


def _convert_to_tool(function: Callable[..., Any]) -> Tool:
    return function if isinstance(function, Tool) else Tool(function)


class ToolCalls(BaseModel):
    """The tool calls that a model requests. Each has a `name`, `args` and `execute(functions)`."""

    ToolCall: ClassVar[type[RequestedToolCall]] = RequestedToolCall

    tool_calls: list[RequestedToolCall]

    @classmethod
    def from_dict_list(cls, tool_calls_dicts: Iterable[Mapping[str, Any]]) -> Self:
        """Create an instance from plain data.

        Args:
            tool_calls_dicts: A dict with `name` and `args` for each call.
        """
        return cls.model_validate({"tool_calls": list(tool_calls_dicts)})

    @model_validator(mode="before")
    @classmethod
    def _wrap_list(cls, data: object) -> object:
        return {"tool_calls": data} if isinstance(data, list) else data
