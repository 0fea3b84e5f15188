"""`resume` for modules that can suspend. `Predict` imports this file, so it imports `declaim.agents` lazily."""

from collections.abc import AsyncGenerator, Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from declaim.runtime.sync_bridge import flatten_batches, iterate_batches_sync, run_sync

if TYPE_CHECKING:
    from declaim.agents.loop import Episode
    from declaim.modules.streaming import StreamEvent
    from declaim.tools.approval import Approval


class Resumable[R]:
    """A mixin for modules whose tool loop can be suspended."""

    def resume(
        self,
        suspension: Mapping[str, object] | str,
        *,
        approvals: Mapping[str, Approval] | None = None,
        results: Mapping[str, object] | None = None,
        **call_options: object,
    ) -> R:
        """Continue a suspended run, which may suspend again. Each pending call needs an approval or a result.

        Args:
            suspension: `Suspended.suspension`, or its JSON text.
            approvals: True, False or a `Decision` for each pending call, by call id.
            results: The result of each pending call, by call id. An exception is reported to the model as a failure.
            **call_options: `lm`, `config` and `demos`, which replace those of the suspended call. If that call had an
                `lm` other than the agent's, `lm` is required.
        """
        return run_sync(self.aresume(suspension, approvals=approvals, results=results, **call_options))

    async def aresume(
        self,
        suspension: Mapping[str, object] | str,
        *,
        approvals: Mapping[str, Approval] | None = None,
        results: Mapping[str, object] | None = None,
        **call_options: object,
    ) -> R:
        """Run `resume` asynchronously.

        Args:
            suspension: `Suspended.suspension`, or its JSON text.
            approvals: True, False or a `Decision` for each pending call, by call id.
            results: The result of each pending call, by call id.
            **call_options: `lm`, `config` and `demos`, as for `resume`.
        """
        from declaim.agents.loop import Episode

        result: R = await self._resume_run(
            Episode.from_suspension(self._action_predictor, suspension, approvals or {}, results or {}, call_options)
        )
        return result

    def stream_resume(
        self,
        suspension: Mapping[str, object] | str,
        *,
        approvals: Mapping[str, Approval] | None = None,
        results: Mapping[str, object] | None = None,
        **call_options: object,
    ) -> Generator[StreamEvent | R]:
        """Run `resume`, and yield the events of `stream` followed by the result.

        Args:
            suspension: `Suspended.suspension`, or its JSON text.
            approvals: True, False or a `Decision` for each pending call, by call id.
            results: The result of each pending call, by call id.
            **call_options: `lm`, `config` and `demos`, as for `resume`.
        """
        from declaim.modules.streaming import stream_call_batches

        start = partial(self.aresume, suspension, approvals=approvals, results=results, **call_options)
        return iterate_batches_sync(stream_call_batches(self, start))

    def astream_resume(
        self,
        suspension: Mapping[str, object] | str,
        *,
        approvals: Mapping[str, Approval] | None = None,
        results: Mapping[str, object] | None = None,
        **call_options: object,
    ) -> AsyncGenerator[StreamEvent | R]:
        """Yield the items of `stream_resume` asynchronously.

        Args:
            suspension: `Suspended.suspension`, or its JSON text.
            approvals: True, False or a `Decision` for each pending call, by call id.
            results: The result of each pending call, by call id.
            **call_options: `lm`, `config` and `demos`, as for `resume`.
        """
        from declaim.modules.streaming import stream_call_batches

        start = partial(self.aresume, suspension, approvals=approvals, results=results, **call_options)
        return flatten_batches(stream_call_batches(self, start))

    @property
    def _action_predictor(self) -> Any:
        """The predictor that has the tools."""
        return self

    async def _resume_run(self, episode: Episode) -> Any:
        return await episode.run_as_call()
