"""Request new prompt text from an LM."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypedDict

from declaim.core.errors import BudgetExceeded, ConfigurationError, is_fatal
from declaim.core.example import Prediction
from declaim.evaluation.scoring import RowResult
from declaim.lm.lm import LM
from declaim.modules.module import invoke_module
from declaim.modules.predict import Predict
from declaim.optimizers.engine.proposal_validation import ProposalValidator
from declaim.optimizers.engine.row_formatting import format_fields
from declaim.optimizers.engine.search import SearchState
from declaim.runtime.concurrency import for_each
from declaim.runtime.settings import get_setting, use_resampling
from declaim.runtime.sync_bridge import run_sync
from declaim.signatures.signature import Signature
from declaim.tracing.capture import suspend_capture

CHARACTERS_PER_WORD = 7  # With a margin, since models count words only roughly.
PROPOSALS_PER_SEED = 1_000_000


class StepRecord(TypedDict):
    """One predictor call of a rollout, as it appears in a proposal request."""

    step: str
    inputs: dict[str, str]
    outputs: dict[str, str]


class Proposer:
    """Sample proposals from an LM.

    Args:
        search: The search, which numbers the samples and counts failures.
        lm: The LM that writes proposals. By default, the configured LM, or else the student's.
        temperature: The sampling temperature. By default, 1 if the model accepts a temperature.
    """

    def __init__(self, search: SearchState, lm: LM | None, temperature: float | None = None) -> None:
        if not isinstance(lm, LM | None):
            raise ConfigurationError(f"The model that writes proposals must be an LM, got {lm!r}.")
        predictor_lms = (predictor.lm for predictor in search.predictors.values() if predictor.lm)
        self.search = search
        self.lm = lm or get_setting("lm") or search.student.settings.get("lm") or next(predictor_lms, None)
        self.temperature = temperature
        self.validator = ProposalValidator(search)

    def request_proposals(
        self, signature: type[Signature], requests: Sequence[Mapping[str, object]]
    ) -> list[Prediction | None]:
        """Draw one new sample for each set of inputs in `requests`, concurrently. A failure is counted and is None."""
        search = self.search
        predictor: Predict[Any] = Predict(signature, lm=self.lm)
        first_sample_id = search.options.seed * PROPOSALS_PER_SEED + search.proposal_count
        search.proposal_count += len(requests)
        proposals: list[Prediction | None] = [None] * len(requests)
        errors_by_index: dict[int, Exception] = {}

        async def request_proposal(index: int) -> None:
            inputs = dict(requests[index])
            sample_id = first_sample_id + index
            if self.temperature is not None:
                inputs["config"] = {"temperature": self.temperature, "rollout_id": sample_id}
            try:
                with suspend_capture(), use_resampling(sample_id) if self.temperature is None else nullcontext():
                    proposals[index] = await invoke_module(predictor, (), inputs)
            except Exception as error:
                # BudgetExceeded is raised below, after the requests in flight have completed.
                if is_fatal(error) and not isinstance(error, BudgetExceeded):
                    raise
                errors_by_index[index] = error

        run_sync(for_each(request_proposal, range(len(requests)), limit=search.max_concurrency))
        errors = [errors_by_index[index] for index in sorted(errors_by_index)]
        for error in errors:
            if isinstance(error, BudgetExceeded):
                raise error
        for error in errors:
            search.record_proposal_failure(error)
        return proposals

    def request_texts(self, signature: type[Signature], requests: Sequence[Mapping[str, object]]) -> list[str | None]:
        """Return the last output field of each proposal. An empty string counts as a failure."""
        name = list(signature.output_fields)[-1]
        proposals = self.request_proposals(signature, requests)
        texts = [None if proposal is None else proposal[name].strip() for proposal in proposals]
        for _ in range(texts.count("")):
            self.search.record_proposal_failure(ValueError(f"{name} was empty"))
        return [text or None for text in texts]

    def request_instructions(
        self, signature: type[Signature], requests: Sequence[Mapping[str, object]], original_texts: Sequence[str]
    ) -> list[str | None]:
        """Return a valid replacement, or None, for each of the student's `original_texts`."""
        texts = self.request_texts(self.add_length_limit(signature), requests)
        return [
            text if text and self.validator.accept_text(text, original_text) else None
            for text, original_text in zip(texts, original_texts, strict=True)
        ]

    def add_length_limit(self, signature: type[Signature]) -> type[Signature]:
        """Return `signature` with an instruction that states `max_instruction_length`, if that is set."""
        max_length = self.search.options.max_instruction_length
        if max_length is None:
            return signature
        word_count = max(1, max_length // CHARACTERS_PER_WORD)
        limit = f"The whole resulting text must fit in {max_length} characters, about {word_count} words."
        return signature.with_instructions(f"{signature.instructions}\n{limit}")


def describe_step(path: str, predictor: Predict[Any]) -> str:
    """Return the path and the signature of a predictor."""
    return f"{path} ({predictor.signature.signature})"


def extract_steps(result: RowResult, path: str | None = None) -> list[StepRecord]:
    """Return the inputs and outputs of each predictor call in a rollout, or only of the predictor at `path`."""
    steps = []
    for span in result.trace.spans:
        if span.kind == "predictor" and path in (None, span.name):
            outputs = {"error": str(span.error)} if span.error else span.outputs
            steps.append(StepRecord(step=span.name, inputs=format_fields(span.inputs), outputs=format_fields(outputs)))
    return steps
