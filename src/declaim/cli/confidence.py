"""The `--confidence` option."""

from argparse import Namespace
from collections.abc import Container, Mapping

from declaim.cli.arguments import UsageError
from declaim.evaluation.metrics import get_outputs
from declaim.modules.confidence.options import get_confidence
from declaim.modules.module import Module


def enable_confidence(program: Module) -> None:
    """Make each predictor of `program` measure confidence, unless it has tools or sets the option itself."""
    predictors = [predictor for predictor in Module.predictors(program) if predictor.tool_loop is None]
    for predictor in predictors:
        if predictor.confidence is None:
            predictor.confidence = True
    if not any(predictor.confidence for predictor in predictors):
        raise UsageError("--confidence requires a predictor that has no tools and does not set confidence=False.")


def get_confidence_name(output_names: Container[str]) -> str:
    """Return a name for the measured confidence that is not in `output_names`."""
    name = "confidence"
    while name in output_names:
        name = f"measured_{name}"
    return name


def collect_outputs(options: Namespace, result: object) -> Mapping[str, object]:
    """Return the outputs of `result`, followed by its confidence if --confidence is set."""
    outputs = get_outputs(result)
    if not options.confidence:
        return outputs
    return {**outputs, get_confidence_name(outputs): get_confidence(result)}
