"""Strategies that run a module several times and keep the best result."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from pydantic_core import to_json

from declaim.core.errors import AdapterParseError, ConfigurationError, InputError, LMError, is_fatal
from declaim.core.example import Prediction, get_stored_completions
from declaim.core.serialization import to_json_value
from declaim.core.validation import require_int
from declaim.modules.module import invoke_module, loop_free
from declaim.modules.predict import Predict
from declaim.modules.prompt_cache import critic_advice
from declaim.modules.traversal import named_predictors
from declaim.modules.voting import normalize_vote
from declaim.modules.wrappers import Wrapper
from declaim.runtime.calls import Call, Observer, get_current_call, use_observer
from declaim.runtime.settings import use_resampling
from declaim.runtime.sync_bridge import call_user_function
from declaim.runtime.thread_context import use_context_value
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import Signature


@dataclass
class _SampleAttempt(Observer):
    predictor_calls: list[Call] = field(default_factory=list)
    result: Any = None
    reward: float = -math.inf
    error: Exception | None = None

    def call_ended(self, call: Call) -> None:
        if getattr(call.owner, "is_predictor", False):
            self.predictor_calls.append(call)


class BestOfN[R = Any, **P = ...](Wrapper[R, P]):
    """Sample a module repeatedly, and return the first result that reaches a threshold, or else the best result.

    A failed attempt is skipped. If every attempt fails, the last error is raised.

    Args:
        module: The module to sample.
        N: The maximum number of attempts.
        reward_fn: Takes `(inputs, result)` and returns a number. It may be async.
        threshold: The reward at which sampling stops. By default, all `N` attempts run.
        fail_count: The number of failed attempts to tolerate; `N` by default.
    """

    def __init__(
        self,
        module: Callable[P, R],
        N: int,  # noqa: N803 - DSPy's name
        reward_fn: Callable[[dict[str, Any], R], object],
        threshold: float | None = None,
        fail_count: int | None = None,
    ) -> None:
        super().__init__(module)
        self.N = require_int("N", N)
        self.reward_fn: Callable[..., object] = reward_fn  # an attribute typed with R would make R invariant
        self.threshold = math.inf if threshold is None else threshold
        self.fail_count = N if fail_count is None else fail_count

    @loop_free
    async def aforward(self, /, *args: object, **kwargs: object) -> R:
        inputs = get_current_call().get_named_inputs()
        attempts: list[_SampleAttempt] = []
        failure_count = 0
        while len(attempts) < self.N:
            new_advice = await self._generate_advice(inputs, attempts[-1]) if attempts else {}
            with (
                use_resampling(len(attempts)),
                use_context_value(critic_advice, {**(critic_advice.get() or {}), **new_advice}),
            ):
                attempt = await self._run_attempt(args, kwargs)
            attempts.append(attempt)
            if attempt.error is None:
                attempt.reward = _validate_reward(await call_user_function(self.reward_fn, inputs, attempt.result))
                if attempt.reward >= self.threshold:
                    break
                continue
            failure_count += 1
            if failure_count > min(self.fail_count, self.N - 1):
                attempt.error.add_note(f"{type(self).__name__} stopped after {failure_count} failed attempts.")
                raise attempt.error
        successes = [attempt for attempt in attempts if attempt.error is None]
        best_result: R = max(successes, key=lambda attempt: attempt.reward).result
        return best_result

    async def _run_attempt(self, args: tuple[object, ...], kwargs: dict[str, object]) -> _SampleAttempt:
        attempt = _SampleAttempt()
        try:
            with use_observer(attempt):
                attempt.result = await invoke_module(self.module, args, kwargs)
        except Exception as error:
            if is_fatal(error) or getattr(error, "kind", None) == "bad_request":  # resampling would fail the same way
                raise
            attempt.error = error
        return attempt

    async def _generate_advice(self, inputs: dict[str, object], previous: _SampleAttempt) -> Mapping[Predict, str]:
        return {}


def _validate_reward(value: object) -> float:
    if not isinstance(value, SupportsFloat) or math.isnan(float(value)):
        raise ConfigurationError(f"reward_fn must return a number, but returned {value!r}.")
    return float(value)


class Critique(Signature):
    """A program of model-driven steps fell short of its target. Find which steps are to blame, and tell each what to
    do differently on these inputs. A step sees only its own advice, so make that specific and complete."""

    steps: str = InputField(desc="each step's name, fields and instruction")
    inputs: str = InputField()
    attempt: str = InputField(desc="what each step was given and answered")
    outcome: str = InputField()
    discussion: str = OutputField(desc="what went wrong, and where")
    advice: dict[str, str] = OutputField(desc="by step name; leave out steps that did well")


def _format_json(value: object) -> str:
    return to_json(to_json_value(value)).decode()


class Refine[R = Any, **P = ...](BestOfN[R, P]):
    """Run `BestOfN` with a critic, which reviews each attempt below the threshold and advises the next attempt.

    The arguments are those of `BestOfN`.
    """

    async def _generate_advice(self, inputs: dict[str, object], previous: _SampleAttempt) -> Mapping[Predict, str]:
        predictors = dict(named_predictors(self.module))
        paths = {predictor: path for path, predictor in predictors.items()}
        critic = Predict(Critique, lm=next((predictor.lm for predictor in paths if predictor.lm), None))
        critic_inputs = {
            "steps": "\n".join(
                f"{path} ({predictor.signature.signature}): {predictor.instruction}"
                for path, predictor in predictors.items()
            ),
            "inputs": _format_json(inputs),
            "attempt": "\n".join(
                f"{paths[call.owner]}: {_format_json(call.inputs)} -> {call.error or _format_json(call.output)}"
                for call in previous.predictor_calls
                if call.owner in paths
            ),
            "outcome": self._describe_outcome(previous),
        }
        try:
            critique = await invoke_module(critic, (), critic_inputs)
        except (AdapterParseError, LMError) as error:
            if is_fatal(error):
                raise
            return {}  # a failed critic must not discard the results so far
        return {predictors[path]: text for path, text in critique.advice.items() if path in predictors}

    def _describe_outcome(self, attempt: _SampleAttempt) -> str:
        if attempt.error:
            return f"It failed: {attempt.error}"
        target = "as high as possible" if self.threshold == math.inf else f"{self.threshold:g}"
        outcome = f"It returned {_format_json(attempt.result)} and earned {attempt.reward:g}. The target is {target}."
        if self.reward_fn.__doc__:
            outcome += f" The reward measures: {self.reward_fn.__doc__}"
        return outcome


def majority(
    completions: Prediction | Iterable[object],
    normalize: Callable[[Any], Hashable] | None = normalize_vote,
    field: str | None = None,
) -> Prediction:
    """Return the first completion that has the most common value of a field.

    Args:
        completions: A prediction made with `n` > 1, or a list of predictions. Exceptions in the list are ignored.
        normalize: Converts a value to its vote, or to None for no vote. The default compares strings without case,
            extra whitespace or a final period. None compares exact values.
        field: The field to vote on; the last output by default.
    """
    if isinstance(completions, Prediction):
        completions = get_stored_completions(completions) or [completions]
    results: list[Any] = list(completions)
    successes = [result for result in results if not isinstance(result, Exception)]
    if results and not successes:
        raise results[-1]
    normalize = normalize or _format_json
    votes = [normalize(completion[field or list(completion)[-1]]) for completion in successes]
    vote_counts = Counter(vote for vote in votes if vote is not None)
    if not vote_counts:
        raise InputError("majority has no completion with a value to vote on.")
    winning_vote = vote_counts.most_common(1)[0][0]
    winner = successes[votes.index(winning_vote)]
    return winner if isinstance(winner, Prediction) else Prediction(winner)
