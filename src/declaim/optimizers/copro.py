"""COPRO: coordinate ascent on instructions."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from declaim.core.errors import ConfigurationError
from declaim.evaluation.scoring import MetricFunction
from declaim.lm.lm import LM
from declaim.modules.module import Module
from declaim.optimizers.base import Optimizer
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.proposer import Proposer, describe_step
from declaim.optimizers.engine.racing import FIRST_ROUND_ROWS, estimate_race_cost, race_candidates
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.options import normalize_init_options
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import Signature

_EVALUATE_OPTIONS = ("num_threads", "max_errors", "display_progress", "provide_traceback")


class Improve(Signature):
    """Write an instruction under which a model does this step better than under any tried so far. The attempts run
    from worst to best. Do not describe the format of the reply."""

    step: str = InputField()
    attempts: list[dict[str, Any]] = InputField()
    proposed_instruction: str = OutputField()


@normalize_init_options
@dataclass(eq=False, repr=False)
class COPRO(Optimizer):
    """Race proposed instructions for one predictor at a time, with the other predictors fixed at their best.

    Each proposal request includes the best attempts so far and their scores, as in OPRO (Yang et al. 2023).

    Args:
        prompt_model: The LM that writes instructions. By default, the configured LM.
        metric: Scores the candidates.
        breadth: The number of instructions in each race.
        depth: The number of rounds over all predictors.
        init_temperature: The sampling temperature of `prompt_model`.
    """

    prompt_model: LM | None = None
    metric: MetricFunction | None = None
    breadth: int = 10
    depth: int = 3
    init_temperature: float | None = None

    needs_proposals = True
    _option_minimums = {"breadth": 2, "depth": 1}

    def compile[M: Module](self, student: M, *, eval_kwargs: Mapping[str, object] | None = None, **options: Any) -> M:
        """Return an optimized, frozen copy of `student`.

        Args:
            student: The program to optimize. It is not modified.
            eval_kwargs: DSPy's way to pass `num_threads`, `max_errors`, `display_progress` and `provide_traceback`.
            **options: `trainset`, `valset` and overrides of the constructor's options.
        """
        evaluate_options = {name: value for name, value in (eval_kwargs or {}).items() if name != "display_table"}
        for name in evaluate_options:
            if name not in _EVALUATE_OPTIONS:
                raise ConfigurationError(f"eval_kwargs has {name!r}. Use one of: {', '.join(_EVALUATE_OPTIONS)}.")
        return super().compile(student, **evaluate_options | options)

    def _run_search(self, search: SearchState) -> None:
        tracker = search.budget_tracker
        proposer = Proposer(search, self.prompt_model, self.init_temperature)
        race_count = self.depth * len(search.predictors)
        race_cost = estimate_race_cost(self.breadth, len(search.validation_rows))
        search.announce_plan(race_count * race_cost, race_count * self.breadth)
        search.probe_original()
        attempts: dict[str, dict[str, Candidate]] = {path: {} for path in search.predictors}
        for round_index in range(self.depth):
            for path, predictor in search.predictors.items():
                current_instruction = search.best.params[path].instruction or ""
                attempts[path][current_instruction] = search.best
                request = {
                    "step": describe_step(path, predictor),
                    "attempts": self._format_attempts(search, attempts[path]),
                }
                requested_count = self.breadth if round_index else self.breadth - 1
                # Request no more instructions than the budget can score.
                count = int(max(1, min(requested_count, tracker.remaining_rollouts / FIRST_ROUND_ROWS)))
                candidates = {}
                texts = proposer.request_instructions(Improve, [request] * count, [predictor.instruction] * count)
                for number, text in enumerate(texts, 1):
                    if text:
                        label = f"instruction {round_index + 1}.{number}"
                        candidates[text] = search.best.with_changes(label, {path: {"instruction": text}})
                attempts[path] |= candidates
                race_candidates(search, candidates.values())
                if not tracker.check_affordable(search.count_scored_rows(search.best) + 1):
                    return

    def _format_attempts(self, search: SearchState, attempts: Mapping[str, Candidate]) -> list[dict[str, object]]:
        """Return the best `breadth` scored attempts, worst first."""
        scores = {text: search.get_scores(candidate) for text, candidate in attempts.items()}
        texts = [text for text in scores if scores[text]]
        # Surviving more rows of a race is stronger evidence than a higher mean.
        texts.sort(key=lambda text: (len(scores[text]), fmean(scores[text])))
        return [
            {"instruction": text, "score": round(100 * fmean(scores[text])), "rows": len(scores[text])}
            for text in texts[-self.breadth :]
        ]
