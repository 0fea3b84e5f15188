"""`Ensemble`, which runs several programs on the same inputs and combines their results."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from declaim.core.errors import ConfigurationError
from declaim.core.validation import require_int
from declaim.modules.function_module import module
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.runtime.concurrency import for_each
from declaim.runtime.sync_bridge import call_user_function
from declaim.tracing.snapshot import encode_json_line


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    """Combine programs into one module, which calls them concurrently.

    Args:
        reduce_fn: Converts the list of results to one result, as `majority` does. By default, the list is returned.
        size: The number of programs that each call draws at random. By default, all are called.
        deterministic: Whether equal inputs always draw the same programs.
    """

    reduce_fn: Callable[[list[Any]], object] | None = None
    size: int | None = None
    deterministic: bool = False

    def compile(self, programs: Iterable[Callable[..., object]]) -> EnsembledProgram:
        """Return the combined module. No model is called.

        Args:
            programs: Modules or functions that take the same inputs.
        """
        members = [program if isinstance(program, Module) else module(program) for program in programs]
        required_count = 1 if self.size is None else require_int("size", self.size)
        if len(members) < required_count:
            raise ConfigurationError(f"Ensemble needs at least {required_count} program(s), got {len(members)}.")
        return EnsembledProgram(members, self)


class EnsembledProgram(Module):
    """The result of `Ensemble.compile`."""

    def __init__(self, programs: list[Module], options: Ensemble) -> None:
        self.programs = programs
        self.options = options

    def get_entry_function(self) -> Callable[..., Any]:
        return self.programs[0].get_entry_function()

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        programs = self.programs
        if self.options.size:
            seed = encode_json_line([args, sorted(kwargs.items())]) if self.options.deterministic else None
            programs = random.Random(seed).sample(programs, self.options.size)
        results: list[object] = [None] * len(programs)

        async def call_program(index: int) -> None:
            results[index] = await invoke_module(programs[index], args, kwargs)

        await for_each(call_program, range(len(programs)), limit=len(programs))
        if self.options.reduce_fn is None:
            return results
        return await call_user_function(self.options.reduce_fn, results)
