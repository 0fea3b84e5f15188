"""`ReAct`: an agent that calls tools, then extracts the outputs from its trajectory."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from declaim.agents.attachments import build_observation
from declaim.agents.base import Agent, create_action_predictor
from declaim.agents.history import convert_trajectories_to_text, omit_oldest_trajectories, replace_history
from declaim.agents.loop import Episode
from declaim.agents.loop_config import ToolLoopConfig
from declaim.agents.trajectory import TrajectoryStep, flatten_steps, get_trajectory_key, parse_trajectory
from declaim.agents.transcript import MAX_OVERFLOW_RETRIES, count_steps_to_drop, format_dropped_steps_note
from declaim.core.errors import ContextWindowExceededError, DeclaimError, SignatureError
from declaim.core.example import Prediction, make_prediction, metadata_of
from declaim.lm.lm import LM
from declaim.modules.chain_of_thought import ChainOfThought
from declaim.modules.module import invoke_module, loop_free
from declaim.modules.predict import Predict
from declaim.signatures.fields import InputField
from declaim.signatures.signature import Signature, ensure_signature
from declaim.tools.result_formatting import serialize_tool_value
from declaim.tools.toolset import Tools

if TYPE_CHECKING:
    from declaim.signatures.static_types import DynamicPrediction, DynamicSignature, Reasoned


class ReAct[S: Signature = Any, **P = ...](Agent["Reasoned[S]"]):
    """Call tools for up to `max_iters` steps, then return the signature's outputs, `reasoning` and `trajectory`.

    The `react` predictor takes the steps. Unless its call to `finish` contains the outputs, `extract.predict` extracts
    them from the trajectory. It also does so at the step limit and after repeated malformed replies, and
    `metadata.exhausted` is then True.

    Args:
        signature: The task's signature, as a class or a string.
        tools: The functions, `Tool`s, tool definitions or `ToolSet` that the model may call.
        max_iters: The maximum number of steps in one call.
        instruction: Replaces the signature's instruction for the `react` predictor.
        extract_instruction: Replaces the signature's instruction for `extract.predict`.
        lm: The LM of both predictors. Defaults to the configured LM.
        **options: Other keyword arguments of `Predict`, passed to both predictors.
    """

    @overload
    def __init__(
        self: ReAct[DynamicPrediction, ...],
        signature: DynamicSignature,
        tools: Tools,
        max_iters: int = 20,
        *,
        instruction: str | None = None,
        extract_instruction: str | None = None,
        lm: LM | None = None,
        **options: Any,
    ) -> None: ...
    @overload
    def __init__(
        self,
        signature: Callable[P, S],
        tools: Tools,
        max_iters: int = 20,
        *,
        instruction: str | None = None,
        extract_instruction: str | None = None,
        lm: LM | None = None,
        **options: Any,
    ) -> None: ...
    def __init__(
        self,
        signature: Any,
        tools: Tools,
        max_iters: int = 20,
        *,
        instruction: str | None = None,
        extract_instruction: str | None = None,
        lm: LM | None = None,
        **options: Any,
    ) -> None:
        task = ensure_signature(signature)
        config = ToolLoopConfig(tools, "max_iters", extracts_outputs=True)
        self.react = create_action_predictor(task, config, max_iters, instruction=instruction, lm=lm, **options)
        field = InputField(desc="the tool calls made for this task, and their results")
        extract_signature = task.append(get_trajectory_key(task), field, Any).with_instructions(task.instructions)
        if "reasoning" in task.input_fields:
            raise SignatureError("ReAct adds an output named 'reasoning'. Rename that input field, or use RespAct.")
        self.extract = ChainOfThought(extract_signature, instruction=extract_instruction, lm=lm, **options)

    @property
    def max_iters(self) -> int:
        return self.react.max_turns

    @max_iters.setter
    def max_iters(self, limit: int) -> None:
        self.react.max_turns = limit

    @property
    def _action_predictor(self) -> Predict[Any]:
        return self.react

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Reasoned[S]: ...

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Reasoned[S]: ...

        def forward(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._run_episode(self._create_episode(args, kwargs, "max_iters"))

    async def _run_episode(self, episode: Episode) -> Prediction:
        loop_result = await episode.run_as_call()
        loop_metadata = metadata_of(loop_result)
        key = get_trajectory_key(self.signature)
        trajectory = loop_result[key]
        if len(loop_result) > 1:  # The loop produced the outputs as well as the trajectory.
            values = {key: trajectory, "reasoning": episode.last_thought, **vars(loop_result)}
            return make_prediction(values, loop_metadata)
        steps = parse_trajectory(trajectory)
        for index, result in enumerate(loop_metadata.tool_results):
            observation = build_observation(result, episode.transcript.media_types)
            steps[index] = TrajectoryStep(
                steps[index].thought, result.name, serialize_tool_value(result.arguments), observation
            )
        try:
            extracted = await self._extract_outputs(episode, key, steps)
        except DeclaimError as error:
            vars(error)["trajectory"] = trajectory
            raise
        extract_metadata = metadata_of(extracted)
        metadata = replace(
            extract_metadata,
            repairs=(*loop_metadata.repairs, *extract_metadata.repairs),
            tool_calls=loop_metadata.tool_calls,
            tool_results=loop_metadata.tool_results,
            exhausted=loop_metadata.exhausted,
        )
        return make_prediction({key: trajectory, **vars(extracted)}, metadata)

    async def _extract_outputs(self, episode: Episode, key: str, steps: list[TrajectoryStep]) -> Prediction:
        # A per-call `demos=` applies to the action predictor only.
        inputs = {
            name: value for name, value in episode.kwargs.items() if name != "demos" or name in self.signature.fields
        }
        text_inputs = convert_trajectories_to_text(self.signature, episode.completion.inputs, self.tools)
        inputs = replace_history(self.signature, inputs, text_inputs)
        dropped_count = 0
        overflow_count = 0
        while True:
            trajectory = {"note": format_dropped_steps_note(dropped_count)} if dropped_count else {}
            trajectory |= flatten_steps(steps[dropped_count:], dropped_count)
            try:
                extracted: Prediction = await invoke_module(self.extract, (), {**inputs, key: trajectory})
                return extracted
            except ContextWindowExceededError:
                shorter_inputs = omit_oldest_trajectories(self.signature, inputs)
                if shorter_inputs:
                    inputs = shorter_inputs
                    continue
                overflow_count += 1
                if overflow_count > MAX_OVERFLOW_RETRIES or dropped_count == len(steps):
                    raise
                dropped_count += count_steps_to_drop(len(steps) - dropped_count)
