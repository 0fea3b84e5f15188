"""GEPA with a feedback metric. The stub answers correctly only under the proposed instruction."""

import dspy
from dspy import GEPA
from dspy.teleprompt.gepa.gepa_utils import ScoreWithFeedback
from shared_setup import configure_lm, write_result

lm = configure_lm(dspy)


def score_urgency(gold, pred, trace=None, pred_name=None, pred_trace=None):
    return ScoreWithFeedback(score=float(pred.urgency == gold.urgency), feedback=f"Expected {gold.urgency}.")


rows = [dspy.Example(report=f"Leak in room {index}", urgency="high").with_inputs("report") for index in range(6)]
optimizer = GEPA(metric=score_urgency, max_metric_calls=24, reflection_lm=lm, track_stats=True, num_threads=2)
optimized = optimizer.compile(dspy.Predict("report -> urgency"), trainset=rows[:3], valset=rows[3:])
details = optimized.detailed_results
write_result(
    urgency=optimized(report="Leak in the hall").urgency,
    instructions=details.best_candidate.signature.instructions,
    scores=sorted(details.val_aggregate_scores),
)
