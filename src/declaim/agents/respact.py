"""`RespAct`: an agent that produces its outputs inside the tool loop."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from declaim.agents.base import Agent, create_action_predictor
from declaim.agents.loop import AgentEvent, Episode
from declaim.agents.loop_config import ToolLoopConfig
from declaim.agents.trajectory import make_unique_name
from declaim.core.example import Prediction, make_prediction, metadata_of
from declaim.lm.lm import LM
from declaim.modules.module import loop_free
from declaim.modules.predict import Predict
from declaim.signatures.signature import Signature
from declaim.tools.toolset import Tools

if TYPE_CHECKING:
    from declaim.signatures.static_types import DynamicPrediction, DynamicSignature, Predicted


class RespAct[S: Signature = Any, **P = ...](Agent["Predicted[S]"]):
    """Call tools until the model answers, then return the outputs, the `trajectory` and the number of `steps`.

    A repeated call returns the earlier result without running, unless its tool is `repeatable`.

    Args:
        signature: The task's signature, as a class or a string.
        tools: The functions, `Tool`s, tool definitions or `ToolSet` that the model may call.
        max_steps: The maximum number of steps in one call. Reaching it without an answer raises `StepLimitError`.
        on_event: A sync or async function that receives each `AgentEvent`.
        instruction: Replaces the signature's instruction.
        lm: The agent's LM. Defaults to the configured LM.
        **options: Other keyword arguments of `Predict`, passed to the `act` predictor.
    """

    @overload
    def __init__(
        self: RespAct[DynamicPrediction, ...],
        signature: DynamicSignature,
        tools: Tools,
        max_steps: int = 8,
        on_event: Callable[[AgentEvent], object] | None = None,
        *,
        instruction: str | None = None,
        lm: LM | None = None,
        **options: Any,
    ) -> None: ...
    @overload
    def __init__(
        self,
        signature: Callable[P, S],
        tools: Tools,
        max_steps: int = 8,
        on_event: Callable[[AgentEvent], object] | None = None,
        *,
        instruction: str | None = None,
        lm: LM | None = None,
        **options: Any,
    ) -> None: ...
    def __init__(
        self,
        signature: Any,
        tools: Tools,
        max_steps: int = 8,
        on_event: Callable[[AgentEvent], object] | None = None,
        *,
        instruction: str | None = None,
        lm: LM | None = None,
        **options: Any,
    ) -> None:
        config = ToolLoopConfig(tools, "max_steps", reuses_results=True)
        self.act = create_action_predictor(signature, config, max_steps, instruction=instruction, lm=lm, **options)
        self.on_event = on_event

    @property
    def max_steps(self) -> int:
        return self.act.max_turns

    @max_steps.setter
    def max_steps(self, limit: int) -> None:
        self.act.max_turns = limit

    @property
    def _action_predictor(self) -> Predict[Any]:
        return self.act

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Predicted[S]: ...

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> Predicted[S]: ...

        def forward(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self._run_episode(self._create_episode(args, kwargs, "max_steps"))

    async def _run_episode(self, episode: Episode) -> Prediction:
        episode.on_event = self.on_event
        loop_result = await episode.run_as_call()
        steps_key = make_unique_name("steps", self.signature.output_fields)
        return make_prediction({**vars(loop_result), steps_key: episode.step_count}, metadata_of(loop_result))
