"""The `ray=` option. `declaim.distributed` and Ray are imported only when it is set."""

import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from declaim.core.errors import ConfigurationError, DeclaimError
from declaim.core.optional_dependencies import require_extra

type RayOption = bool | int | Mapping[str, Any] | None
type _AsyncFunction[T] = Callable[..., Coroutine[Any, Any, T]]


class ClusterError(ConfigurationError):
    """The Ray cluster cannot run this program."""


class WorkerLostError(DeclaimError):
    """A row's Ray worker died on every attempt, including one in which the row ran alone."""


def is_local_execution(ray: RayOption) -> bool:
    """Return whether `ray` selects local execution. `{}` selects a cluster, and 0 is an error that is raised later."""
    return ray is None or ray is False


def distribute_function[T](ray: RayOption, function: _AsyncFunction[T]) -> _AsyncFunction[T]:
    """Return `function`, or a loop-free function that runs each call of it on a Ray worker.

    Args:
        ray: The value of the `ray=` option.
        function: A loop-free function. It is sent to each worker once, with the current settings.
    """
    if is_local_execution(ray):
        return function
    actor_options = dict(ray) if isinstance(ray, Mapping) else {"workers": ray}
    worker_count = actor_options.pop("workers", True)
    if not isinstance(worker_count, int) or worker_count < 1:
        raise ConfigurationError(
            f"ray must be True, a worker count >= 1, or a dict such as "
            f"{{'workers': 4, 'num_gpus': 1}}, got {worker_count!r}."
        )
    if sys.version_info >= (3, 15):
        raise ClusterError("ray= requires Python 3.14, because Ray has no build for Python 3.15.")
    with require_extra("ray", "Running on Ray"):
        from declaim.distributed.executor import RayExecutor
        from declaim.distributed.worker import is_on_worker
    if is_on_worker.get():
        return function
    return RayExecutor(function, None if worker_count is True else worker_count, actor_options).run_row
