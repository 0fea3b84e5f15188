"""`Cascade`: modules in order of cost, of which the first confident one answers."""

from collections.abc import Callable, Iterable

from declaim.core.errors import AdapterParseError, ConfigurationError, LMError, is_fatal
from declaim.modules.confidence.options import get_confidence, is_confidence_required
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.modules.wrappers import Wrapper
from declaim.runtime.calls import suppress_streaming
from declaim.runtime.thread_context import use_context_value


class Cascade[R, **P = ...](Wrapper[R, P]):
    """Call modules in order, and return the first result whose confidence reaches a threshold, or else the last result.

    Every module but the last measures its confidence, even without `confidence=True`, and is skipped if its model
    fails. Only the last module streams, so a rejected answer is never shown.

    Args:
        *modules: Two or more modules with the same inputs, usually from the cheapest to the most accurate.
        min_confidence: The lowest confidence at which a result is returned, from 0 to 1.
        fields: The outputs that must all reach `min_confidence`. By default, every output except `reasoning`.
    """

    def __init__(self, *modules: Callable[P, R], min_confidence: float, fields: Iterable[str] | None = None) -> None:
        self.modules: list[Module] = []
        for module in modules:
            if not isinstance(module, Module):
                raise ConfigurationError(
                    f"Cascade takes Modules, got a {type(module).__name__}. Convert a function with module(fn)."
                )
            self.modules.append(module)
        if len(modules) < 2:
            raise ConfigurationError(f"Cascade requires at least 2 modules, got {len(modules)}.")
        if isinstance(min_confidence, bool) or not (
            isinstance(min_confidence, int | float) and 0 <= min_confidence <= 1
        ):
            raise ConfigurationError(f"min_confidence must be a number from 0 to 1, got {min_confidence!r}.")
        self.min_confidence = min_confidence
        self.fields = None if fields is None else tuple(fields)
        if isinstance(fields, str) or self.fields == ():
            raise ConfigurationError(f"fields must be a non-empty list of output names, got {fields!r}.")

    @property
    def module(self) -> Module:  # type: ignore[override]
        """The first module, which declares the inputs."""
        return self.modules[0]

    @loop_free
    async def aforward(self, /, *args: object, **kwargs: object) -> R:
        result: R
        for index, module in enumerate(self.modules[:-1]):
            try:
                with suppress_streaming(), use_context_value(is_confidence_required, True):
                    result = await invoke_module(module, args, dict(kwargs))
            except (AdapterParseError, LMError) as error:
                if is_fatal(error):
                    raise
                continue
            confidence = get_confidence(result, self.fields)
            if confidence is None:
                raise self._make_unmeasured_error(index)
            if confidence >= self.min_confidence:
                return result
        result = await invoke_module(self.modules[-1], args, kwargs)
        return result

    def _make_unmeasured_error(self, index: int) -> ConfigurationError:
        subject = f"the fields {list(self.fields)}" if self.fields else "its outputs"
        return ConfigurationError(
            f"modules[{index}] of the Cascade returned no confidence for {subject}. It must return a Prediction with "
            "the unchanged outputs of a predictor that has no tools and does not set confidence=False."
        )
