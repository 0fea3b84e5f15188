"""The base class of the agents, and the lookup of a program's tools."""

from typing import Any

from declaim.agents.loop import Episode
from declaim.agents.loop_config import ToolLoopConfig
from declaim.core.errors import InputError
from declaim.core.example import Prediction
from declaim.lm.lm import LM
from declaim.modules.module import Module, attach_total_usage
from declaim.modules.predict import Predict
from declaim.modules.resumable import Resumable
from declaim.modules.traversal import named_predictors
from declaim.runtime.calls import Call
from declaim.signatures.signature import Signature
from declaim.tools.tool import Tool
from declaim.tools.toolset import Tools, ToolSet


def create_action_predictor(signature: Any, config: ToolLoopConfig, max_steps: int, /, **options: Any) -> Predict[Any]:
    """Create the predictor that runs an agent's tool loop."""
    if "max_turns" in options:
        raise InputError(f"This agent does not accept `max_turns=`. Set its step limit with `{config.limit_name}=`.")
    predictor: Predict[Any] = Predict(signature, max_turns=max_steps, **options)
    predictor.set_tool_loop(config)
    return predictor


class Agent[R](Module, Resumable[R]):
    """A module that runs one tool loop and converts its outcome to a prediction."""

    @property
    def _action_predictor(self) -> Predict[Any]:
        raise NotImplementedError

    async def _run_episode(self, episode: Episode) -> Prediction:
        raise NotImplementedError

    @property
    def signature(self) -> type[Signature]:
        return self._action_predictor.signature

    @property
    def tools(self) -> ToolSet:
        return self._action_predictor.tools

    @tools.setter
    def tools(self, tools: Tools) -> None:
        self._action_predictor.tools = tools

    @property
    def lm(self) -> LM | None:
        return self.get_lm()

    @lm.setter
    def lm(self, lm: LM | None) -> None:
        self.set_lm(lm)

    async def _resume_run(self, episode: Episode) -> Any:
        with Call("module", self, episode.kwargs) as call:
            call.output = attach_total_usage(await self._run_episode(episode), call)
        return call.output

    def _create_episode(self, args: tuple[object, ...], kwargs: dict[str, Any], limit_name: str) -> Episode:
        max_steps = None if limit_name in self.signature.input_fields else kwargs.pop(limit_name, None)
        predictor = self._action_predictor
        assert predictor.tool_loop is not None
        return predictor.tool_loop.create_episode(predictor, args, kwargs, max_steps)


def tools_of(module: object) -> dict[str, Tool]:
    """Return every tool of a program by name, including the tools inside code mode.

    Args:
        module: A predictor, or a program that contains predictors.
    """
    tools_by_name: dict[str, Tool] = {}
    for _, predictor in named_predictors(module):
        if predictor.tool_loop:
            for tool in predictor.tool_loop.tools.values():
                tools_by_name.update({nested.name: nested for nested in tool.walk()})
    return tools_by_name
