"""DSPy's names for classes and functions that declaim has under another name or call shape."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from declaim.core.errors import ConfigurationError, DeclaimError, LMError
from declaim.core.example import Example, Prediction
from declaim.embeddings.retriever import Embeddings
from declaim.evaluation.metrics import answer_exact_match, answer_f1
from declaim.modules.module import Module
from declaim.optimizers.random_search import BootstrapFewShotWithRandomSearch
from declaim.runtime.sync_bridge import call_user_function, run_sync

BaseModule = Module
BootstrapRS = BootstrapFewShotWithRandomSearch
DSPyError = DeclaimError
EmbeddingsWithScores = Embeddings
LMConfigurationError = ConfigurationError
LMProviderError = LMError
ScoreWithFeedback = Prediction


def is_retryable_lm_error(error: BaseException) -> bool:
    """Return whether `error` is a provider failure after which a retry can succeed.

    Args:
        error: Any exception.
    """
    return isinstance(error, LMError) and error.retryable


def syncify(program: Callable[..., Any], in_place: bool = True) -> Callable[..., Any]:
    """Return a sync callable for `program`. Every module is one already, so a module is returned as it is.

    Args:
        program: A module or an async function.
        in_place: Has no effect, because `program` is never modified.
    """
    if not inspect.iscoroutinefunction(program):
        return program

    @wraps(program)
    def call_sync(*args: object, **kwargs: object) -> object:
        return run_sync(call_user_function(program, *args, **kwargs))

    return call_sync


def EM(prediction: str, answers_list: Sequence[str]) -> bool:  # noqa: N802 - DSPy's name
    """Return `answer_exact_match` for the string `prediction` and the accepted answers."""
    return answer_exact_match(Example(answer=answers_list), Prediction(answer=prediction))


def F1(prediction: str, answers_list: Sequence[str]) -> float:  # noqa: N802 - DSPy's name
    """Return `answer_f1` for the string `prediction` and the accepted answers."""
    return answer_f1(Example(answer=answers_list), Prediction(answer=prediction))
