"""`Predict`: one signature, and one model call unless it has tools."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, overload

from declaim.adapters.adapter import Adapter, get_default_adapter
from declaim.adapters.native_reasoning import use_native_reasoning
from declaim.core.errors import InputError, LMNotConfiguredError
from declaim.core.example import Prediction, get_row_fields
from declaim.core.messages import Message, Prefix, Reply, append_text
from declaim.lm.provider import Capabilities
from declaim.modules.completion import CompletionRequest, complete_request
from declaim.modules.confidence.measurement import complete_with_confidence
from declaim.modules.confidence.options import is_confidence_required, validate_confidence_option
from declaim.modules.module import Module, loop_free
from declaim.modules.prompt_cache import CachedPrompt, critic_advice, warn_about_unlabeled_demos
from declaim.modules.resumable import Resumable
from declaim.modules.state.params import Demo, PredictorParams, current_overlay
from declaim.runtime.callbacks import CallbackStep
from declaim.runtime.calls import Call
from declaim.runtime.settings import current_rollout, get_setting
from declaim.runtime.sync_bridge import run_in_thread, run_sync
from declaim.signatures.signature import Signature, ensure_signature
from declaim.tracing.request_keys import PER_CALL_KEYWORDS

if TYPE_CHECKING:
    from declaim.agents.loop_config import ToolLoopConfig
    from declaim.lm.lm import LM
    from declaim.modules.classifier.classifier import Classifier
    from declaim.modules.knn.demos import NearestDemos
    from declaim.signatures.static_types import DynamicPrediction, DynamicSignature, Predicted
    from declaim.tools.toolset import Tools, ToolSet

DEFAULT_CAPABILITIES = Capabilities(structured_output=True)  # used to render a prompt when no LM is set
INVALID_OPTION_MESSAGES = {
    "instructions": "Predict takes `instruction=`, not `instructions=`.",
    "callbacks": "Callbacks are set with configure(callbacks=[...]) or context(callbacks=[...]).",
    "on_event": "Only RespAct takes `on_event=`. Other agents report their tool calls through .stream() and callbacks.",
    **dict.fromkeys(
        ["max_iters", "max_steps"],
        "The step limit is `max_iters=` for ReAct, `max_steps=` for RespAct and `max_turns=` for Predict.",
    ),
}
NO_LM_MESSAGE = """No language model is configured. Add one of these lines before the call:
    declaim.configure(lm=declaim.LM("openai/MODEL_NAME"))  # hosted; reads OPENAI_API_KEY
    declaim.configure(lm=declaim.LM("local/HuggingFaceTB/SmolLM2-360M-Instruct"))  # on this machine; no key"""


class Chat(list[Message]):
    """A list of messages, with the inputs that it was rendered from, which the signature's validators need."""

    def __init__(self, messages: Iterable[Message], inputs: Mapping[str, object]) -> None:
        super().__init__(messages)
        self.inputs = inputs


# The base class argument is a string because it is evaluated at run time, where `Predicted` is not imported.
class Predict[S: Signature = Any, **P = ...](Module, Resumable["Predicted[S]"]):
    """Request a signature's outputs from a model.

    A call takes the inputs as keyword arguments, and also `lm=`, `config=` and `demos=` unless an input has that name.

    Args:
        signature: A `Signature` subclass, or a string such as "question -> answer".
        instruction: Replaces the signature's instruction.
        demos: Examples that are rendered as earlier turns.
        tools: Tools that the model may call. The result then also has a `trajectory`.
        lm: Replaces the configured model.
        adapter: Replaces the configured adapter.
        name: The predictor's path in `module(fn)`, and its name in traces.
        max_repairs: The maximum number of additional turns for a reply that fails to parse.
        max_turns: With `tools`, the maximum number of replies, including those that fail to parse.
            Exceeding it raises `StepLimitError`.
        confidence: Whether to measure the confidence of each output, in `metadata.fields`. True uses token
            probabilities, or agreement among 5 samples if the model has none. An integer uses agreement among that
            many samples. By default, it is measured only where a `Cascade` needs it.
        **lm_options: Request options for the model, such as `temperature` and `n`.
    """

    is_predictor = True
    _shared_attribute_names = ("demos",)

    # Class-level defaults, for subclasses that do not set these.
    _signature: type[Signature]
    nearest: NearestDemos | None = None
    classifier: Classifier | None = None
    tool_descriptions: Mapping[str, str] | None = None
    tool_loop: ToolLoopConfig | None = None
    _confidence: bool | int | None = None

    @overload
    def __init__(
        self: Predict[DynamicPrediction, ...],
        signature: DynamicSignature,
        *,
        instruction: str | None = None,
        demos: Iterable[Demo] = (),
        tools: Tools | None = None,
        lm: LM | None = None,
        adapter: Adapter | None = None,
        name: str | None = None,
        max_repairs: int = 1,
        max_turns: int = 8,
        confidence: bool | int | None = None,
        **lm_options: object,
    ) -> None: ...
    @overload
    def __init__(
        self,
        signature: Callable[P, S],
        *,
        instruction: str | None = None,
        demos: Iterable[Demo] = (),
        tools: Tools | None = None,
        lm: LM | None = None,
        adapter: Adapter | None = None,
        name: str | None = None,
        max_repairs: int = 1,
        max_turns: int = 8,
        confidence: bool | int | None = None,
        **lm_options: object,
    ) -> None: ...
    def __init__(
        self,
        signature: Any,
        *,
        instruction: str | None = None,
        demos: Iterable[Demo] = (),
        tools: Tools | None = None,
        lm: LM | None = None,
        adapter: Adapter | None = None,
        name: str | None = None,
        max_repairs: int = 1,
        max_turns: int = 8,
        confidence: bool | int | None = None,
        **lm_options: object,
    ) -> None:
        if invalid_names := lm_options.keys() & INVALID_OPTION_MESSAGES:
            raise InputError(INVALID_OPTION_MESSAGES[min(invalid_names)])
        self.signature = signature
        if instruction is not None:
            self.instruction = instruction
        self.demos: list[Demo] = list(demos)
        self.lm = lm
        self.adapter = adapter
        self.name = name
        self.max_repairs = max_repairs
        self.max_turns = max_turns
        self.confidence = confidence
        self.config: dict[str, Any] = lm_options
        self._prompts: dict[tuple[int, type], CachedPrompt] = {}
        if tools is not None:
            self.tools = tools
        elif self.demos:
            self.get_cached_prompt(lm, None)  # an invalid demo raises here, not on the first call

    @property
    def signature(self) -> type[Signature]:
        """The inputs, outputs and instruction."""
        return self._signature

    @signature.setter
    def signature(self, signature: type[Signature] | str) -> None:
        new_signature = ensure_signature(signature)
        if self.classifier and _get_field_types(new_signature) != _get_field_types(self._signature):
            self.classifier = None  # it was fitted on other inputs or labels
        self._signature = new_signature

    @property
    def instruction(self) -> str:
        """The signature's instruction. Setting it changes only this predictor."""
        return self._signature.instructions

    @instruction.setter
    def instruction(self, instruction: str) -> None:
        self._signature = self._signature.with_instructions(instruction)

    @property
    def confidence(self) -> bool | int | None:
        """The `confidence` option."""
        return self._confidence

    @confidence.setter
    def confidence(self, confidence: bool | int | None) -> None:
        validate_confidence_option(confidence, has_tools=self.tool_loop is not None)
        self._confidence = confidence

    @property
    def tools(self) -> ToolSet:
        """The tools that the model may call."""
        from declaim.tools.toolset import ToolSet

        return self.tool_loop.tools if self.tool_loop else ToolSet()

    @tools.setter
    def tools(self, tools: Tools) -> None:
        from declaim.agents.loop_config import ToolLoopConfig

        self.set_tool_loop((self.tool_loop or ToolLoopConfig()).with_tools(tools))

    def reset(self) -> None:
        """Remove the demos, the classifier and the model."""
        self.demos = []
        self.nearest = None
        self.classifier = None
        self.lm = None

    def get_config(self) -> dict[str, Any]:
        """Return the request options."""
        return self.config

    def update_config(self, **options: object) -> None:
        """Add or replace request options.

        Args:
            **options: Request options, such as `temperature`.
        """
        self.config = {**self.config, **options}

    def set_tool_loop(self, loop: ToolLoopConfig | None) -> None:
        """Set the tool loop configuration, and validate it."""
        validate_confidence_option(self._confidence, has_tools=loop is not None)
        self.tool_loop = loop
        if loop:
            loop.validate_step_limit(self.max_turns)
        self.get_cached_prompt(self.lm, None)  # an invalid demo or stop tool raises here, not on the first call

    @property
    def demo_signature(self) -> type[Signature]:
        """The fields that are saved for a demo: the signature's and, with tools, a `trajectory`."""
        return self.tool_loop.build_demo_signature(self._signature) if self.tool_loop else self._signature

    if TYPE_CHECKING:  # a signature without overloads gives clearer errors, and is assignable to Callable

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Predicted[S]: ...

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Predicted[S]: ...

        def forward(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.tool_loop:
            return await self.tool_loop.create_episode(self, args, kwargs).run_loop()
        if self.classifier or self.nearest or current_overlay.get():  # these may have to wait for an embedder
            classified = None if args else await self._classify_inputs(kwargs)
            if classified is not None:
                return classified
            request = await self.abuild_completion_request(args, kwargs)
        else:
            request = self.build_completion_request(args, kwargs)
        prediction, _ = await self._complete_request(request)
        return prediction

    async def _classify_inputs(self, kwargs: dict[str, object]) -> Prediction | None:
        """Return the classifier's prediction, or None if the model must answer."""
        raw_inputs, lm, params, options = self._split_arguments(kwargs)
        classifier = (params and params.classifier) or self.classifier
        if classifier is None:
            return None
        # A classifier has only one answer, so it cannot serve a call that asks for several, or for another one.
        completion_count = options.get("n") or (lm and lm.kwargs.get("n")) or 1
        if completion_count != 1 or any(current_rollout.get()) or len(raw_inputs) < len(kwargs):
            return None
        compiled = self._signature.compiled
        return await classifier.predict_outputs(compiled, compiled.inputs.validate(raw_inputs))

    def _complete_request(self, request: CompletionRequest) -> Awaitable[tuple[Prediction, Reply]]:
        confidence = is_confidence_required.get() if self._confidence is None else self._confidence
        if confidence:
            return complete_with_confidence(request, confidence)
        return complete_request(request)

    def build_chat(self, /, *args: P.args, **kwargs: P.kwargs) -> Chat:
        """Return the exact messages that a call would send. Nothing is sent, and no LM is required.

        Args:
            *args: Rejected, as in a call: inputs are keyword arguments.
            **kwargs: The arguments of the call.
        """
        raw_inputs, lm, params, _ = self._split_arguments(kwargs)
        prompt, messages, inputs = self._render_messages(args, raw_inputs, lm, params)
        return Chat(deepcopy([*prompt.prefix.messages, *messages]), inputs)

    def call_and_parse(self, chat: Sequence[Message]) -> tuple[Predicted[S], Chat]:
        """Send `chat`, and return the prediction and a new chat that ends with the reply.

        Args:
            chat: Messages, usually from `build_chat`. They are not modified.
        """
        return run_sync(self.acall_and_parse(chat))

    async def acall_and_parse(self, chat: Sequence[Message]) -> tuple[Predicted[S], Chat]:
        """Run `call_and_parse` asynchronously.

        Args:
            chat: Messages, usually from `build_chat`. They are not modified.
        """
        lm = _require_lm(self.lm or get_setting("lm"))
        prompt = self.get_cached_prompt(lm, self._get_overlay_params())
        prefix = prompt.prefix
        inputs = getattr(chat, "inputs", {})
        if tuple(chat[: len(prefix.messages)]) != prefix.messages:  # the cached prefix does not apply
            prefix = Prefix((), prefix.schema, prefix.tools, prefix.needs_thinking_summary)
        messages = deepcopy(list(chat[len(prefix.messages) :]))
        request = CompletionRequest(
            lm, prompt.adapter, prompt.signature, prefix, messages, inputs, self.config, self.max_repairs
        )
        with Call("module", self, inputs) as call:
            if self.tool_loop:
                call.output, new_messages = await self.tool_loop.create_episode(self, (), dict(inputs)).continue_chat(
                    request
                )
            else:
                call.output, reply = await self._complete_request(request)
                new_messages = [*request.messages[len(messages) :], reply.message]
        return call.output, Chat([*chat, *deepcopy(new_messages)], inputs)

    async def abuild_completion_request(self, args: tuple[object, ...], kwargs: dict[str, object]) -> CompletionRequest:
        """Run `build_completion_request`, on a thread if it calls an embedder, which would block the event loop."""
        params = self._get_overlay_params()
        nearest = (params and params.nearest) or self.nearest
        if nearest and nearest.embedder is not None:
            return await run_in_thread(lambda: self.build_completion_request(args, kwargs))
        return self.build_completion_request(args, kwargs)

    def build_completion_request(self, args: tuple[object, ...], kwargs: dict[str, object]) -> CompletionRequest:
        """Validate and render a call's arguments as a completion request."""
        raw_inputs, lm, params, options = self._split_arguments(kwargs)
        if get_setting("callbacks"):
            adapter = self.get_cached_prompt(lm, params).adapter
            with CallbackStep("adapter_format", adapter, {"signature": self._signature, "inputs": raw_inputs}) as step:
                prompt, messages, inputs = self._render_messages(args, raw_inputs, lm, params)
                step.output = [*prompt.prefix.messages, *messages]
        else:
            prompt, messages, inputs = self._render_messages(args, raw_inputs, lm, params)
        lm = lm or _require_lm(lm)
        return CompletionRequest(
            lm, prompt.adapter, prompt.signature, prompt.prefix, messages, inputs, options, self.max_repairs
        )

    def _split_arguments(
        self, kwargs: dict[str, Any]
    ) -> tuple[dict[str, object], LM | None, PredictorParams | None, dict[str, object]]:
        """Return a call's inputs, model, overlay parameters and request options."""
        lm = self.lm or get_setting("lm")
        params = self._get_overlay_params()
        if PER_CALL_KEYWORDS.isdisjoint(kwargs):
            return kwargs, lm, params, self.config
        inputs = dict(kwargs)
        overrides = {name: inputs.pop(name, None) for name in PER_CALL_KEYWORDS - set(self._signature.input_fields)}
        if overrides.get("demos") is not None:
            params = PredictorParams(demos=overrides["demos"]).over(params)
        options = {**self.config, **(overrides.get("config") or {})}
        return inputs, overrides.get("lm") or lm, params, options

    def _render_messages(
        self, args: tuple[object, ...], kwargs: dict[str, object], lm: LM | None, params: PredictorParams | None
    ) -> tuple[CachedPrompt, list[Message], dict[str, object]]:
        """Return the cached prefix, the messages that follow it, and the validated inputs."""
        signature = self._signature
        if args:
            usage = ", ".join(f"{name}=..." for name in signature.input_fields)
            raise InputError(f"A predictor takes its inputs by name: predictor({usage}).")
        inputs = signature.compiled.inputs.validate(kwargs)
        prompt = self.get_cached_prompt(lm, params)
        messages = prompt.adapter.input_turns(signature, inputs)
        if nearest := (params and params.nearest) or self.nearest:
            demos = nearest.select_demos(inputs)
            messages[:0] = [
                turn for demo in demos for turn in prompt.adapter.demo_turns(signature, get_row_fields(demo))
            ]
        advice_by_predictor = critic_advice.get()
        if advice_by_predictor and (advice_text := advice_by_predictor.get(self)):
            messages[-1] = append_text(messages[-1], f"\n\nAdvice from a review of an earlier attempt: {advice_text}")
        return prompt, messages, inputs

    def _get_overlay_params(self) -> PredictorParams | None:
        params_by_predictor = current_overlay.get()
        return params_by_predictor.get(self) if params_by_predictor else None

    def get_cached_prompt(self, lm: LM | None, params: PredictorParams | None) -> CachedPrompt:
        """Return the request prefix for `lm` and `params`, rendering it if the cached one is stale."""
        adapter = (
            self.adapter
            or get_setting("adapter")
            or get_default_adapter(lm.capabilities if lm else DEFAULT_CAPABILITIES)
        )
        signature = self._signature
        if self.tool_loop:
            adapter = adapter.get_tool_loop_adapter()
        if lm and lm.binding.uses_native_reasoning:
            adapter = use_native_reasoning(adapter, signature)
        instruction = signature.instructions
        demos: Sequence[Demo] = self.demos
        cache = self._prompts
        if params:
            cache = params._prompts  # one cache for each candidate, so that candidates never evict each other
            if params.instruction is not None:
                instruction = params.instruction
            if params.demos is not None:
                demos = params.demos
        if self.tool_loop:
            tool_descriptions = self.tool_descriptions
            if params and params.tool_descriptions is not None:
                tool_descriptions = params.tool_descriptions
            adapter = self.tool_loop.get_call_format(adapter, signature, lm, tool_descriptions or {})
        key = (id(self), type(adapter))
        prompt = cache.get(key)
        if prompt is None or not prompt.is_valid_for(adapter, signature, instruction, demos):
            prompt = cache[key] = CachedPrompt(adapter, signature, instruction, demos)
            if demos is self.demos:  # an overlay's demos come from an optimizer, not from the user
                warn_about_unlabeled_demos(self, demos)
        return prompt

    def _detach_state(self) -> None:
        self.instruction = self.instruction  # creates a new signature, since `instructions` is assignable
        self.demos = [_copy_demo(demo) for demo in self.demos]
        self.config = dict(self.config)
        self.tool_descriptions = copy(self.tool_descriptions)
        if self.tool_loop:  # its cached call formats refer to the original's tools
            self.tool_loop = self.tool_loop.with_tools(self.tool_loop.tools)

    def _get_child_attributes(self) -> Iterable[tuple[str, object]]:
        for name, value in super()._get_child_attributes():
            if name not in ("demos", "_prompts", "tool_loop"):
                yield name, value
        if self.tool_loop:
            yield "tools", MappingProxyType(self.tool_loop.tools)  # not a dict, which would be a direct reference

    def _get_copyable_attributes(self) -> dict[str, object]:
        return {**super()._get_copyable_attributes(), "_prompts": {}}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._signature.signature!r})"


def _get_field_types(signature: type[Signature]) -> dict[str, object]:
    return {name: field.annotation for name, field in signature.fields.items()}


def _require_lm(lm: LM | None) -> LM:
    if lm is None:
        raise LMNotConfiguredError(NO_LM_MESSAGE)
    return lm


def _copy_demo(demo: Demo) -> Demo:
    try:
        return deepcopy(demo)
    except TypeError:  # an extra field cannot be copied, such as an open file
        return copy(demo)
