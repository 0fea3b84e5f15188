"""The tools and loop policy that a predictor holds between calls."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import PlainSerializer

from declaim.adapters.adapter import Adapter
from declaim.agents.loop import Episode
from declaim.agents.native_calls import NativeCallFormat
from declaim.agents.prompted_calls import PromptedCallFormat
from declaim.agents.tool_call_formats import ToolCallFormat
from declaim.agents.trajectory import get_trajectory_key
from declaim.core.errors import ConfigurationError, SignatureError
from declaim.core.validation import require_int
from declaim.lm.lm import LM
from declaim.signatures.fields import OutputField
from declaim.signatures.signature import SignatureMeta
from declaim.tools.result_formatting import serialize_tool_value
from declaim.tools.toolset import Tools, ToolSet

if TYPE_CHECKING:
    from declaim.modules.predict import Predict

MAX_CACHED_FORMATS = 64


class ToolLoopConfig:
    """A predictor's tools, and the policies in which `Predict`, `ReAct` and `RespAct` differ.

    Args:
        tools: The tools that the model may call.
        limit_name: The name of the public parameter that limits the steps, for error messages.
        extracts: Whether another predictor extracts the outputs, so that an episode may end without them.
        reuses_results: Whether a repeated call returns the earlier result instead of running again.
    """

    native_format_class: ClassVar[type[ToolCallFormat]] = NativeCallFormat
    prompted_format_class: ClassVar[type[ToolCallFormat]] = PromptedCallFormat

    def __init__(
        self,
        tools: Tools = (),
        limit_name: str = "max_turns",
        *,
        extracts_outputs: bool = False,
        reuses_results: bool = False,
    ) -> None:
        self.tools = tools if isinstance(tools, ToolSet) else ToolSet(tools)
        self.limit_name = limit_name
        self.extracts_outputs = extracts_outputs
        self.reuses_results = reuses_results
        self._format_cache: dict[Hashable, ToolCallFormat] = {}

    def with_tools(self, tools: Tools) -> ToolLoopConfig | None:
        """Return a copy with other tools, or None for a `Predict` without tools, which needs no loop."""
        config = type(self)(
            tools, self.limit_name, extracts_outputs=self.extracts_outputs, reuses_results=self.reuses_results
        )
        return config if config.tools or self.extracts_outputs or self.reuses_results else None

    def create_episode(
        self, predictor: Predict[Any], args: tuple[object, ...], kwargs: dict[str, Any], max_steps: int | None = None
    ) -> Episode:
        """Create the episode for one call of `predictor`."""
        return Episode(predictor, args, kwargs, max_steps)

    def build_demo_signature(self, signature: SignatureMeta) -> Any:
        """Return `signature` with the trajectory as an additional output, as demos store it."""
        annotation = Annotated[Any, PlainSerializer(serialize_tool_value)]
        return signature.append(get_trajectory_key(signature), OutputField(), annotation)

    def get_call_format(
        self, adapter: Adapter, signature: SignatureMeta, lm: LM | None, descriptions: Mapping[str, str]
    ) -> Any:
        """Return the `ToolCallFormat` that replaces `adapter` when the predictor renders its prompt."""
        # Read on every call: the capability changes when a server rejects native tool calls.
        is_native = lm is not None and lm.provider.capabilities().tools
        media_types = lm.capabilities.media if lm else frozenset()
        is_embedded = lm is not None and lm.binding.is_embedded
        key = (adapter, signature.compiled, is_native, media_types, is_embedded, *descriptions.items())
        call_format = self._format_cache.get(key)
        if call_format is None:
            self._validate_tools(signature, descriptions)
            if len(self._format_cache) >= MAX_CACHED_FORMATS:
                self._format_cache.clear()
            format_class = self.native_format_class if is_native else self.prompted_format_class
            call_format = format_class(
                adapter, signature, self.tools, descriptions, self.extracts_outputs, media_types, is_embedded
            )
            self._format_cache[key] = call_format
        return call_format

    def _validate_tools(self, signature: SignatureMeta, descriptions: Mapping[str, str]) -> None:
        names = [nested.name for tool in self.tools.values() for nested in tool.walk()]
        for name in descriptions:
            if name not in names:
                raise ConfigurationError(f"tool_descriptions has {name!r}, but the tools are: {', '.join(names)}.")
        required = [field.key for field in signature.output_fields.values() if field.required]
        for tool in self.tools.values():
            if tool.stop and not set(required) <= set(tool.args):
                raise SignatureError(f"Stop tool {tool.name!r} needs an argument for each of: {', '.join(required)}.")

    def validate_step_limit(self, max_steps: int) -> int:
        """Return `max_steps`, or raise `ConfigurationError` if it is not an integer >= 1."""
        return require_int(self.limit_name, max_steps)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_format_cache": {}}
