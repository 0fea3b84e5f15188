"""Learned state as a value, and overlays that apply it without modifying the program."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError
from declaim.core.example import Example
from declaim.modules.copying import copy_program
from declaim.modules.traversal import ModuleNode, named_predictors
from declaim.runtime.thread_context import create_scope_variable, leave_ended_scopes, use_context_value

if TYPE_CHECKING:
    from declaim.modules.classifier.classifier import Classifier
    from declaim.modules.knn.demos import NearestDemos
    from declaim.modules.predict import Predict
    from declaim.modules.prompt_cache import CachedPrompt

type Demo = Example | Mapping[str, Any]
type ParamsByPath = Mapping[str, PredictorParams | Mapping[str, object]]

PARAMETER_NAMES = ("instruction", "demos", "nearest", "tool_descriptions", "classifier")


@dataclass(frozen=True)
class PredictorParams:
    """The learned state of one predictor. A parameter that is None leaves the predictor's value unchanged.

    Args:
        instruction: The instruction.
        demos: The fixed demos.
        nearest: A pool from which demos are selected for each call.
        tool_descriptions: Replacement descriptions, by tool name.
        classifier: Answers instead of the model when it is confident.
    """

    instruction: str | None = None
    demos: Sequence[Demo] | None = None
    nearest: NearestDemos | None = None
    tool_descriptions: Mapping[str, str] | None = None
    classifier: Classifier | None = None
    _prompts: dict[tuple[int, type], CachedPrompt] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __reduce__(self) -> tuple[type[PredictorParams], tuple[object, ...]]:
        return PredictorParams, tuple(getattr(self, name) for name in PARAMETER_NAMES)

    def filled(self) -> dict[str, Any]:
        """Return the parameters that are not None, by name."""
        values = {name: getattr(self, name) for name in PARAMETER_NAMES}
        return {name: value for name, value in values.items() if value is not None}

    def over(self, below: PredictorParams | None) -> PredictorParams:
        """Merge these parameters with defaults.

        Args:
            below: Supplies each parameter that is None here.
        """
        if below is None:
            return self
        return PredictorParams(**(below.filled() | self.filled()))


class Params(Mapping[str, PredictorParams]):
    """The learned state of a program: `Params({"respond.predict": {"instruction": ..., "demos": [...]}})`.

    Args:
        by_path: A `PredictorParams`, or a dict of its arguments, for each predictor path.
    """

    def __init__(self, by_path: ParamsByPath | None = None) -> None:
        self._by_path = {path: _to_predictor_params(path, params) for path, params in (by_path or {}).items()}

    @classmethod
    def of(cls, program: ModuleNode) -> Params:
        """Return a snapshot of a program's current state.

        Args:
            program: The module to read.
        """
        predictors = named_predictors(copy_program(program, copy_data=False))
        return cls(
            {path: {name: getattr(predictor, name) for name in PARAMETER_NAMES} for path, predictor in predictors}
        )

    def __getitem__(self, path: str) -> PredictorParams:
        return self._by_path[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_path)

    def __len__(self) -> int:
        return len(self._by_path)

    def __or__(self, overrides: ParamsByPath) -> Params:
        """Merge with `overrides`, whose parameters take precedence unless they are None."""
        merged = {path: params.over(self.get(path)) for path, params in Params(overrides).items()}
        return Params({**self, **merged})

    def __repr__(self) -> str:
        values = {path: params.filled() for path, params in self.items()}
        return f"Params({values!r})"

    def applied_to[N: ModuleNode](self, program: N) -> N:
        """Return a copy of a program that has this state.

        Args:
            program: The module to copy. It is not modified.
        """
        program_copy = copy_program(program)
        for predictor, params in _resolve_paths(program_copy, self):
            for name, value in params.filled().items():
                setattr(predictor, name, value)
            predictor._detach_state()
        return program_copy


def _to_predictor_params(path: str, params: PredictorParams | Mapping[str, Any]) -> PredictorParams:
    if isinstance(params, PredictorParams):
        return params
    if not isinstance(params, Mapping) or not set(params) <= set(PARAMETER_NAMES):
        raise ConfigurationError(f"The params of {path!r} must be a dict with keys from: {', '.join(PARAMETER_NAMES)}.")
    return PredictorParams(**params)


def _resolve_paths(program: ModuleNode, params: Params) -> list[tuple[Predict, PredictorParams]]:
    predictors = dict(named_predictors(program, skip_data=True))  # an optimizer calls this for each rollout
    if not params.keys() <= predictors.keys():
        predictors = dict(named_predictors(program))
    for path in params:
        if path not in predictors:
            raise ConfigurationError(f"The program has no predictor {path!r}. It has: {', '.join(predictors)}.")
    return [(predictors[path], predictor_params) for path, predictor_params in params.items()]


# Keyed by identity, so that an overlay never affects another program's predictor with the same path.
current_overlay: ContextVar[Mapping[Predict, PredictorParams] | None] = create_scope_variable("declaim.overlay", None)


@contextmanager
def with_params(program: ModuleNode, params: ParamsByPath) -> Iterator[None]:
    """Override a program's learned state for the calls inside a `with` block.

    Args:
        program: The module whose predictors are overridden. It is not modified.
        params: A `PredictorParams`, or a dict of its arguments, for each predictor path.
    """
    leave_ended_scopes()
    outer_overlay = current_overlay.get() or {}
    overrides = {
        predictor: predictor_params.over(outer_overlay.get(predictor))
        for predictor, predictor_params in _resolve_paths(program, Params(params))
    }
    with use_context_value(current_overlay, {**outer_overlay, **overrides}):
        yield
