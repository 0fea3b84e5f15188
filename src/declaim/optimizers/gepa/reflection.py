"""Rewrite one instruction or tool description from rollouts and their feedback."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from declaim.agents.base import tools_of
from declaim.core.errors import AdapterParseError, LMError, is_fatal
from declaim.evaluation.errors import describe_error
from declaim.evaluation.scoring import RowResult
from declaim.lm.lm import LM
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.label_definitions import propose_label_definitions
from declaim.optimizers.engine.proposer import Proposer, describe_step, extract_steps
from declaim.optimizers.engine.row_formatting import format_fields, truncate_value
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import TrainingRow
from declaim.optimizers.gepa.cases import ReflectionCase, format_cases
from declaim.runtime.sync_bridge import run_sync
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import Signature
from declaim.tools.tool import Tool

type InstructionProposer = Callable[..., Mapping[str, str]]


class Reflect(Signature):
    """You improve the instruction of another model, which got some cases wrong. Compare each wrong output with the
    correct one and its feedback, and work out the general rule that gives the correct one. Then write the whole new
    instruction: what is right in the current one, followed by a rule for each kind of mistake. The model will see only
    your instruction and new inputs, so do not quote or answer the cases."""

    purpose: str = InputField()
    current_instruction: str = InputField()
    cases: str = InputField()
    proposed_instruction: str = OutputField(desc="the task, then the rules")


@dataclass(frozen=True)
class PromptComponent:
    """The instruction of the predictor at `path`, or the description of its `tool`."""

    name: str
    path: str
    tool: Tool | None = field(default=None, compare=False)

    def get_text(self, candidate: Candidate) -> str:
        """Return the text of this component in `candidate`."""
        params = candidate.params[self.path]
        if self.tool:
            return (params.tool_descriptions or {}).get(self.tool.name, self.tool.desc)
        return params.instruction or ""


def list_components(search: SearchState) -> list[PromptComponent]:
    """Return the instruction of each predictor, followed by the description of each tool."""
    components = [PromptComponent(path, path) for path in search.predictors]
    for path, predictor in search.predictors.items():
        components += [PromptComponent(f"{path}:{name}", path, tool) for name, tool in tools_of(predictor).items()]
    return components


class Reflector:
    """Propose improved texts for prompt components.

    Args:
        search: The search.
        lm: The LM that writes the texts.
        custom_proposer: Replaces the LM. It takes `candidate`, `reflective_dataset` and `components_to_update`.
    """

    def __init__(self, search: SearchState, lm: LM | None, custom_proposer: InstructionProposer | None = None) -> None:
        self._search = search
        self._proposer = Proposer(search, lm)
        self._custom_proposer = custom_proposer
        self._original_rewrite_counts: Counter[PromptComponent] = Counter()

    def propose_texts(
        self, candidate: Candidate, components: Sequence[PromptComponent], rows: list[TrainingRow]
    ) -> dict[PromptComponent, str]:
        """Return a new text for each component that ran on `rows`, unless its proposal failed."""
        results = self._search.get_results(candidate, rows)
        dataset: dict[PromptComponent, list[ReflectionCase]] = {}
        for component in components:
            for row, result in zip(rows, results, strict=True):
                case = self._build_case(component, row, result)
                if case:
                    dataset.setdefault(component, []).append(case)
        if self._custom_proposer and dataset:
            return self._call_custom_proposer(self._custom_proposer, candidate, dataset)
        definitions = self._propose_definitions(candidate, list(dataset))
        dataset = {component: cases for component, cases in dataset.items() if component not in definitions}
        requests = [
            {
                "purpose": self._describe_purpose(component),
                "current_instruction": component.get_text(candidate),
                "cases": format_cases(cases),
            }
            for component, cases in dataset.items()
        ]
        original_texts = [component.get_text(self._search.original) for component in dataset]
        texts = self._proposer.request_instructions(Reflect, requests, original_texts)
        return definitions | {component: text for component, text in zip(dataset, texts, strict=True) if text}

    def _propose_definitions(
        self, candidate: Candidate, components: Sequence[PromptComponent]
    ) -> dict[PromptComponent, str]:
        """Define the labels of a step in the first rewrite of its original instruction, and in every second one."""
        texts = {}
        for component in components:
            if component.tool or component.get_text(candidate) != component.get_text(self._search.original):
                continue
            self._original_rewrite_counts[component] += 1
            if self._original_rewrite_counts[component] % 2:
                texts[component] = propose_label_definitions(self._proposer, component.path)
        return {component: text for component, text in texts.items() if text}

    def _call_custom_proposer(
        self,
        proposer: InstructionProposer,
        candidate: Candidate,
        dataset: Mapping[PromptComponent, list[ReflectionCase]],
    ) -> dict[PromptComponent, str]:
        current_texts = {component.name: component.get_text(candidate) for component in list_components(self._search)}
        records = {component.name: [case.build_record() for case in cases] for component, cases in dataset.items()}
        self._search.proposal_count += 1
        try:
            proposal = proposer(
                candidate=current_texts,
                reflective_dataset=records,
                components_to_update=[component.name for component in dataset],
            )
            texts = {component: proposal.get(component.name, "").strip() for component in dataset}
        except Exception as error:
            if is_fatal(error):
                raise
            self._search.record_proposal_failure(error)
            return {}
        validator = self._proposer.validator
        return {
            component: text
            for component, text in texts.items()
            if text and validator.accept_text(text, component.get_text(self._search.original), allow_copies=True)
        }

    def _describe_purpose(self, component: PromptComponent) -> str:
        step = describe_step(component.path, self._search.predictors[component.path])
        tool = component.tool
        if tool:
            return f"the description of the tool {tool.name}({', '.join(tool.args)}), which the step {step} may call"
        return f"the instruction of the step {step}"

    def _build_case(self, component: PromptComponent, row: TrainingRow, result: RowResult) -> ReflectionCase | None:
        steps = extract_steps(result, component.path)
        if not steps:
            return None
        step = next((step for step in steps if "error" in step["outputs"]), steps[-1])
        feedback = self._get_feedback(component.path, row, result)
        if not feedback:
            feedback = f"The run scored {result.score:g}."
            if row.labels:
                feedback += f" The expected result was {format_fields(row.labels)}."
        # The metric decides what is correct: an output with the top score may differ from its label.
        has_top_score = result.score >= max(self._search.max_score, 1)
        labels = {} if has_top_score else format_fields(row.labels)
        return ReflectionCase(step["inputs"], step["outputs"], labels, truncate_value(feedback))

    def _get_feedback(self, path: str, row: TrainingRow, result: RowResult) -> str:
        metric = self._search.metric
        if result.error:
            return f"The run failed: {describe_error(result.error)}"
        if not metric.accepts_pred_name:
            return result.feedback
        try:
            with self._search.shared_replies.deduplicate_rollout(row.input_hash):
                score = run_sync(metric.compute_score(row.example, result.prediction, result.trace, pred_name=path))
        except (LMError, AdapterParseError) as error:
            if is_fatal(error):
                raise
            return result.feedback
        return score.feedback or result.feedback
