"""Record trained models in a `Program`, whose file has one model for each step."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from declaim.core.errors import ConfigurationError
from declaim.lm.lm import LM
from declaim.modules.module import Module
from declaim.modules.predict import Predict

MODEL_ENTRY_NAME = "finetuned"


@runtime_checkable
class _FileProgram(Protocol):
    """The part of `Program` that is used here. Importing that class would require the `cli` extra."""

    steps: dict[str, Module]

    def set_step_model(self, step_name: str, lm: LM, *, entry_name: str) -> None: ...


def require_one_predictor_per_step(program: Module) -> None:
    """Raise `ConfigurationError` if `program` is a `Program` with a step that has several predictors."""
    if not isinstance(program, _FileProgram):
        return
    for name, step in program.steps.items():
        if len(step.predictors()) > 1:
            raise ConfigurationError(
                f"multitask=False trains a model for each predictor of the step {name!r}, but a program file has "
                "one model for each step."
            )


def record_step_models(program: Module, trained_predictors: Sequence[Predict[Any]]) -> None:
    """If `program` is a `Program`, write the models of `trained_predictors` into its document."""
    if not isinstance(program, _FileProgram):
        return
    for name, step in program.steps.items():
        lms = [predictor.lm for predictor in step.predictors() if predictor.lm and predictor in trained_predictors]
        if lms:
            program.set_step_model(name, lms[0], entry_name=MODEL_ENTRY_NAME)
