"""The tool loop of an `RLM`, in which a script can submit the outputs."""

from collections.abc import Sequence
from typing import Any

from declaim.agents.loop import Episode, StepLimitError, reject_call
from declaim.agents.loop_config import ToolLoopConfig
from declaim.agents.rlm.prompt import NativeVariableFormat, PromptedVariableFormat, dump_variables
from declaim.agents.rlm.repl import Repl, ReplTool
from declaim.agents.rlm.sub_lm import SubLM
from declaim.core.errors import ConfigurationError
from declaim.core.example import Prediction, metadata_of
from declaim.core.messages import ToolCall
from declaim.core.metadata import ToolResult
from declaim.lm.lm import LM
from declaim.modules.completion import CompletionRequest
from declaim.modules.predict import Predict
from declaim.tools.toolset import Tools, ToolSet

DEFAULT_MAX_LLM_CALLS = 50

_ONE_SCRIPT_NOTICE = "Not run, since a reply can run only one script. Send it again if you still need it."
_LAST_STEP_NOTE = "You cannot run more code. Give the final answer now, from what you have seen."


class RLMEpisode(Episode):
    """An episode with a Python session. After the step limit, the model is asked once more for the outputs."""

    sub_lm: LM | None = None
    max_llm_calls = DEFAULT_MAX_LLM_CALLS

    async def run_loop(self, completion: CompletionRequest | None = None) -> Prediction:
        completion = completion or await self.predictor.abuild_completion_request(self.args, self.kwargs)
        [tool] = self.config.tools.values()
        assert isinstance(tool, ReplTool)
        signature = self.predictor.signature
        self.variables = dump_variables(signature, completion.inputs)
        repl = Repl(
            tool,
            self.variables,
            SubLM(self.sub_lm or completion.lm, self.max_llm_calls),
            get_results=lambda: self.transcript.results,
            output_keys=[field.key for field in signature.output_fields.values()],
            parse_outputs=lambda text: self.call_format.parse_outputs(text, self.completion.inputs),
        )
        self.runner.tools = ToolSet([repl.tool])
        try:
            return await super().run_loop(completion)
        finally:
            await repl.close()

    async def _run_steps(self) -> Prediction:
        try:
            return await super()._run_steps()
        except StepLimitError:
            prediction = await self._request_final_answer()
            if prediction is None:
                raise
            metadata_of(prediction).exhausted = True
            return prediction

    async def _request_final_answer(self) -> Prediction | None:
        self.transcript.append_note(_LAST_STEP_NOTE)
        reply, step = await self._request_step()
        if all(self.call_format.match_terminal_tool(call["name"]) for call in step.calls):
            return await self._execute_step(reply, step)
        return None

    async def _run_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        # Scripts share variables, so a later one must not run while the first waits for an approval.
        results = await super()._run_calls(calls[:1])
        return [*results, *(reject_call(call, _ONE_SCRIPT_NOTICE) for call in calls[1:])]

    def _find_submitted_answer(self) -> Prediction | None:
        transcript = self.transcript
        if not transcript.steps:
            return None
        start = transcript.call_offsets[-2]
        for result in transcript.results[start:]:
            if result.state and result.state["outputs"] is not None:
                answer = self.call_format.parse_outputs(result.state["outputs"], self.completion.inputs)
                self.last_thought = transcript.thoughts[start]
                self.last_turn = {"role": "assistant", "content": result.state["outputs"]}
                self._stream_outputs(result.state["outputs"])
                prediction = self._build_prediction(None, answer)
                metadata_of(prediction).model = self.completion.lm.model
                return prediction
        return None


class RLMLoopConfig(ToolLoopConfig):
    """The loop policy of an `RLM`'s predictor."""

    native_format_class = NativeVariableFormat
    prompted_format_class = PromptedVariableFormat

    def with_tools(self, tools: Tools) -> ToolLoopConfig | None:
        if tools is not self.tools:
            raise ConfigurationError("The tools of an RLM cannot be replaced. Create another with RLM(..., tools=).")
        return super().with_tools(tools)

    def create_episode(
        self, predictor: Predict[Any], args: tuple[object, ...], kwargs: dict[str, Any], max_steps: int | None = None
    ) -> Episode:
        return RLMEpisode(predictor, args, kwargs, max_steps)
