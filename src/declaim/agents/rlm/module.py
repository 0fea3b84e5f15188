"""The `RLM` module."""

import keyword
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from declaim.adapters.input_formatting import get_input_layout
from declaim.agents.base import Agent, create_action_predictor
from declaim.agents.loop import AgentEvent, Episode
from declaim.agents.rlm.episode import DEFAULT_MAX_LLM_CALLS, RLMEpisode, RLMLoopConfig
from declaim.agents.rlm.prompt import VARIABLES_KEY, describe_variables
from declaim.agents.rlm.repl import ReplTool
from declaim.agents.rlm.sub_lm import SubLM
from declaim.core.errors import ConfigurationError, SignatureError
from declaim.core.example import Prediction, make_prediction, metadata_of
from declaim.core.media import History
from declaim.core.validation import require_int
from declaim.lm.lm import LM
from declaim.modules.module import loop_free
from declaim.modules.predict import Predict
from declaim.signatures.fields import InputField
from declaim.signatures.signature import Signature, ensure_signature
from declaim.tools.toolset import Tools, ToolSet

if TYPE_CHECKING:
    from declaim.signatures.static_types import DynamicPrediction, DynamicSignature, Predicted

_UNSUPPORTED_OPTIONS = {
    "interpreter_factory": "Scripts always run on Monty. Set its limits with timeout= and memory_mb=.",
    "history_processor": "Old steps are omitted when the context overflows. Pass a shorter history= to omit more.",
}


class RLM[S: Signature = Any, **P = ...](Agent["Predicted[S]"]):
    """Answer from inputs that stay in Python variables, which the model explores with code and model queries.

    The result has the outputs, `final_reasoning`, and a `trajectory` with each script's `reasoning`, `code` and
    `output`. Unless the signature has a `History` input, it also has a `history` to pass to the next call as
    `history=`. Requires the `code` extra.

    Args:
        signature: The task's signature, as a class or a string.
        max_iters: The maximum number of steps. The model is then asked once for the outputs, and
            `metadata.exhausted` is True. If that reply has none, `StepLimitError` is raised.
        max_llm_calls: The maximum number of prompts that the scripts of one call send.
        max_output_chars: The maximum number of characters of a script's output that the model receives.
        verbose: Whether to log each script and its output to the "declaim" logger, at level INFO.
        tools: The tools that scripts can call. They keep their own timeouts and approvals.
        sub_lm: The model that scripts query. Defaults to the agent's LM.
        timeout: The time limit of each script in seconds, excluding the time spent in tools and queries.
        memory_mb: The heap limit of the session in megabytes, including the inputs.
        max_calls: The maximum number of calls to tools and query functions in one script.
        **options: Other keyword arguments of `Predict`, passed to the `generate_action` predictor.
    """

    @overload
    def __init__(
        self: RLM[DynamicPrediction, ...],
        signature: DynamicSignature,
        max_iters: int = 20,
        max_llm_calls: int = DEFAULT_MAX_LLM_CALLS,
        max_output_chars: int = 10_000,
        verbose: bool = False,
        tools: Tools | None = None,
        sub_lm: LM | None = None,
        *,
        timeout: float = 30.0,
        memory_mb: int = 512,
        max_calls: int = 200,
        **options: Any,
    ) -> None: ...
    @overload
    def __init__(
        self,
        signature: Callable[P, S],
        max_iters: int = 20,
        max_llm_calls: int = DEFAULT_MAX_LLM_CALLS,
        max_output_chars: int = 10_000,
        verbose: bool = False,
        tools: Tools | None = None,
        sub_lm: LM | None = None,
        *,
        timeout: float = 30.0,
        memory_mb: int = 512,
        max_calls: int = 200,
        **options: Any,
    ) -> None: ...
    def __init__(
        self,
        signature: Any,
        max_iters: int = 20,
        max_llm_calls: int = DEFAULT_MAX_LLM_CALLS,
        max_output_chars: int = 10_000,
        verbose: bool = False,
        tools: Tools | None = None,
        sub_lm: LM | None = None,
        *,
        timeout: float = 30.0,
        memory_mb: int = 512,
        max_calls: int = 200,
        **options: Any,
    ) -> None:
        for name, advice in _UNSUPPORTED_OPTIONS.items():
            if options.pop(name, None) is not None:
                raise ConfigurationError(f"RLM does not support {name}=. {advice}")
        self.max_llm_calls = require_int("max_llm_calls", max_llm_calls, minimum=0)
        self.verbose = verbose
        self.sub_lm = sub_lm
        functions = ToolSet([*SubLM().create_tools(), ToolSet(tools or ())])
        tool = ReplTool(functions, timeout=timeout, memory_mb=memory_mb, max_calls=max_calls)
        tool.max_result_chars = require_int("max_output_chars", max_output_chars)
        task = ensure_signature(signature)
        self._adds_history = not get_input_layout(task.compiled).history_fields
        self._validate_field_names(task, [*tool.get_identifiers(), "SUBMIT", "print"])
        if self._adds_history:
            task = task.append("history", InputField(default=None), History | None).with_instructions(task.instructions)
        self.generate_action = create_action_predictor(task, RLMLoopConfig([tool], "max_iters"), max_iters, **options)

    def _validate_field_names(self, task: type[Signature], function_names: list[str]) -> None:
        reserved_names = {"trajectory", "final_reasoning", VARIABLES_KEY}
        if self._adds_history:
            reserved_names.add("history")
        for name in task.fields:
            if name in reserved_names:
                raise SignatureError(f"RLM uses the name {name!r} for its own data. Rename that field.")
            if name in task.input_fields and (name in function_names or keyword.iskeyword(name)):
                raise SignatureError(f"The input {name!r} is a function or a keyword in scripts. Rename that field.")

    @property
    def signature(self) -> type[Signature]:
        signature = self.generate_action.signature
        return signature.delete("history") if self._adds_history else signature

    @property
    def max_iters(self) -> int:
        return self.generate_action.max_turns

    @max_iters.setter
    def max_iters(self, limit: int) -> None:
        self.generate_action.max_turns = limit

    @property
    def _action_predictor(self) -> Predict[Any]:
        return self.generate_action

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Predicted[S]: ...

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Predicted[S]: ...

        def forward(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._run_episode(self._create_episode(args, kwargs, "max_iters"))

    async def _run_episode(self, episode: Episode) -> Prediction:
        assert isinstance(episode, RLMEpisode)
        episode.sub_lm = self.sub_lm
        episode.max_llm_calls = self.max_llm_calls
        episode.on_event = _log_event if self.verbose else None
        loop_result = await episode.run_as_call()
        transcript = episode.transcript
        trajectory = [
            {"reasoning": thought, "code": result.arguments["code"], "output": result.text}
            for thought, result in zip(transcript.thoughts, transcript.results, strict=True)
            if result.state
        ]
        values = {**vars(loop_result), "trajectory": trajectory}
        if self._adds_history:
            history = episode.completion.inputs["history"]
            earlier_turns = history.messages if isinstance(history, History) else []
            turn = {VARIABLES_KEY: describe_variables(episode.variables), **values}
            values["history"] = History(messages=[*earlier_turns, turn])
        return make_prediction({**values, "final_reasoning": episode.last_thought}, metadata_of(loop_result))


def _log_event(event: AgentEvent) -> None:
    logging.getLogger("declaim").info("RLM step %d, %s: %s", event.step, event.type, event.text)
