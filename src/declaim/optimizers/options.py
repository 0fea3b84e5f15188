"""Validate the option names of an optimizer, including those that DSPy programs pass."""

import dataclasses
import warnings
from collections.abc import Mapping
from functools import wraps
from typing import TYPE_CHECKING, Any

from declaim.core.errors import ConfigurationError

if TYPE_CHECKING:
    from declaim.optimizers.base import Optimizer

_ALWAYS_ENABLED_OPTIONS = ("track_stats", "add_format_failure_as_feedback")
_LOGGING_OPTIONS = (
    "verbose",
    "track_best_outputs",
    "warn_on_score_mismatch",
    "use_mlflow",
    "use_wandb",
    "wandb_api_key",
    "wandb_init_kwargs",
)


def normalize_options(optimizer: Optimizer, options: Mapping[str, object]) -> dict[str, Any]:
    """Map `options` to the dataclass fields of `optimizer`. An option that would affect the search is never dropped."""
    field_names = [field.name for field in dataclasses.fields(optimizer)]
    normalized = {}
    for name, value in options.items():
        if name in field_names:
            normalized[name] = value
        elif name == "log_dir":
            normalized["run_dir"] = options.get("run_dir") or value
        elif name == "requires_permission_to_run":
            if value:
                raise ConfigurationError(
                    f"{optimizer.name} does not prompt for confirmation. Remove {name}, and limit cost with budget=."
                )
        elif name in _LOGGING_OPTIONS:
            if value:
                hint = "report_of(result) lists the candidates, and run_dir= stores every reply"
                warnings.warn(f"{name} has no effect in {optimizer.name}: {hint}.", stacklevel=3)
        elif name not in _ALWAYS_ENABLED_OPTIONS:
            raise ConfigurationError(f"{optimizer.name} has no option {name!r}. Use one of: {', '.join(field_names)}.")
    return normalized


def normalize_init_options[C: type](cls: C) -> C:
    """Apply `normalize_options` to the keyword arguments of a dataclass's `__init__`, preserving its signature."""
    original_init = vars(cls)["__init__"]

    @wraps(original_init)
    def init_with_normalized_options(self: Optimizer, /, *args: object, **options: object) -> None:
        original_init(self, *args, **normalize_options(self, options))

    cls.__init__ = init_with_normalized_options  # type: ignore[misc]
    return cls
