"""Complete a predictor's request, and measure the confidence of each output field."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from declaim.core.errors import AdapterParseError, LMRefusalError
from declaim.core.example import Prediction, metadata_of
from declaim.core.messages import Reply, Request
from declaim.core.metadata import FieldMetadata
from declaim.lm.logprobs import AUTO_LOGPROBS
from declaim.modules.completion import CompletionRequest, complete_request
from declaim.modules.confidence.inheritance import record_measured_fields
from declaim.modules.confidence.spans import find_value_spans
from declaim.modules.confidence.token_probabilities import TokenSequence
from declaim.modules.voting import normalize_vote
from declaim.runtime.calls import suppress_streaming
from declaim.runtime.concurrency import for_each
from declaim.runtime.settings import use_resampling
from declaim.signatures.fields import Field
from declaim.signatures.labels import list_labels

DEFAULT_SAMPLE_COUNT = 5


class _Measurement(NamedTuple):
    confidence: float
    probabilities: dict[Any, float] | None = None


async def complete_with_confidence(request: CompletionRequest, confidence: bool | int) -> tuple[Prediction, Reply]:
    """Return the result of `complete_request`, with a confidence in the metadata of each field.

    Args:
        request: The predictor's request.
        confidence: True to use token probabilities if the reply has them, or the number of samples to compare.
    """
    sample_template = replace(request)  # a repair turn changes `request.messages`
    if confidence is True:
        request.options = {**request.options, "logprobs": AUTO_LOGPROBS}
    prediction, reply = await complete_request(request)
    fields = request.signature.output_fields
    measurements = _measure_from_tokens(fields, prediction, reply) if confidence is True else None
    if measurements is None:
        sample_count = DEFAULT_SAMPLE_COUNT if confidence is True else confidence
        samples = [prediction, *await _draw_samples(sample_template, sample_count - 1)]
        measurements = {name: _measure_agreement(field, samples, sample_count) for name, field in fields.items()}
    metadata = metadata_of(prediction)
    metadata.fields = {
        name: replace(metadata.fields.get(name) or FieldMetadata(""), **measurement._asdict())
        for name, measurement in measurements.items()
    }
    record_measured_fields(prediction)
    return prediction, reply


def _measure_from_tokens(
    fields: Mapping[str, Field], prediction: Prediction, reply: Reply
) -> dict[str, _Measurement] | None:
    """Return the measurement of each field, or None if the reply's tokens do not cover every value."""
    tokens = TokenSequence(reply.logprobs)
    text = reply.text.strip()
    text_offset = tokens.text.rfind(text)  # the tokens may begin with the model's thinking
    spans = find_value_spans(text, fields, metadata_of(prediction).fields) if text_offset >= 0 else None
    if spans is None:
        return None
    measurements = {}
    for name, field in fields.items():
        span = spans[name]._replace(start=spans[name].start + text_offset, end=spans[name].end + text_offset)
        labels = list_labels(field.annotation)
        if prediction[name] in labels:
            answer_index = labels.index(prediction[name])
            probabilities = tokens.compute_label_probabilities(span, labels, answer_index)
            measurements[name] = _Measurement(
                probabilities[answer_index], dict(zip(labels, probabilities, strict=True))
            )
        else:
            measurements[name] = _Measurement(tokens.compute_value_probability(span))
    return measurements


def _measure_agreement(field: Field, samples: list[Prediction], sample_count: int) -> _Measurement:
    """Return the share of `sample_count` that equals the first sample. A failed sample is absent from `samples`."""
    values = [sample[field.name] for sample in samples]
    labels = list_labels(field.annotation)
    if values[0] in labels:
        probabilities = {label: values.count(label) / sample_count for label in labels}
        return _Measurement(probabilities[values[0]], probabilities)
    votes = [normalize_vote(value) for value in values]
    return _Measurement(votes.count(votes[0]) / sample_count)


async def _draw_samples(template: CompletionRequest, count: int) -> list[Prediction]:
    """Return the valid predictions among `count` samples, which share one request if the provider supports `n`."""
    lm = template.lm
    # A fixed temperature of 0 would make every sample agree. Resampling sets it to 1 where the model accepts that.
    options = {**template.options, "n": None, "temperature": None}
    choices: list[Reply] = []
    samples: list[Prediction] = []

    async def complete_sample(index: int) -> None:
        choice = choices[index] if index < len(choices) else None
        with use_resampling(index), suppress(AdapterParseError, LMRefusalError):
            sample, _ = await replace(template, options=options).send_and_parse(choice)
            samples.append(sample)

    # The attempt index -1 gives the samples other seeds than those of `n` and `BestOfN`.
    with suppress_streaming(), use_resampling(-1):
        reply = None
        if "n" in lm.capabilities.options:
            with suppress(LMRefusalError):
                reply = await lm.send(Request(template.prefix, template.messages, {**options, "n": count}))
                choices = [replace(choice, others=()) for choice in (reply, *reply.others)]
        await for_each(complete_sample, range(count), limit=count)
    if reply and len(samples) == count:
        lm.keep(reply)
    return samples
