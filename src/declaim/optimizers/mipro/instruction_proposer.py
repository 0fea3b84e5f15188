"""Propose instructions grounded in the program, the data and accepted runs (Opsahl-Ong et al. 2024)."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from declaim.optimizers.bootstrap import AcceptedRun
from declaim.optimizers.engine.proposer import Proposer, describe_step
from declaim.optimizers.engine.row_formatting import MAX_VALUE_LENGTH, format_fields
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import shuffle_copy
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import Signature

RUNS_PER_PROPOSAL = 3
TIPS = (
    "Be brief.",
    "Spell out the cases that are easy to confuse, and how to tell them apart.",
    "Say who the model should act as.",
    "Give a method to follow, one step after another.",
    "Try an angle that the current instruction does not take.",
    "Say what goes wrong when the answer is careless.",
)


class Summarize(Signature):
    """These rows come from the data of one task. In a few sentences, say what the task is, and what someone who
    does it should know about its inputs and its answers."""

    rows: list[dict[str, str]] = InputField()
    summary: str = OutputField()


class Propose(Signature):
    """Write a new instruction under which a model does this step of a program well. Use what the background tells
    of the program, its data and its good runs. The model will see only your instruction and new inputs, so state
    general rules, and do not quote or answer the runs. Do not describe the format of the reply."""

    step: str = InputField()
    current_instruction: str = InputField()
    background: dict[str, Any] = InputField()
    proposed_instruction: str = OutputField()


def describe_program(search: SearchState) -> dict[str, object]:
    """Return the program's steps, and the source code of its `forward` if that is user code with a source file."""
    program = search.student.program
    steps = [describe_step(path, predictor) for path, predictor in program.named_predictors()]
    description: dict[str, object] = {"program_steps": steps}
    entry_point = inspect.unwrap(program.get_entry_function())
    if not str(getattr(entry_point, "__module__", "")).startswith("declaim."):
        with suppress(OSError, TypeError):
            description["program_code"] = inspect.getsource(entry_point)[: 2 * MAX_VALUE_LENGTH]
    return description


def summarize_data(search: SearchState, proposer: Proposer, row_count: int) -> dict[str, object]:
    """Return an LM's summary of `row_count` random training rows, or an empty dict if the request fails."""
    rows = shuffle_copy(search.train_rows, search.rng)[:row_count]
    (summary,) = proposer.request_texts(Summarize, [{"rows": [format_fields(vars(row.example)) for row in rows]}])
    return {"data": summary} if summary else {}


def propose_instructions(
    search: SearchState,
    proposer: Proposer,
    count: int,
    background: Mapping[str, object],
    runs: Sequence[AcceptedRun],
    *,
    use_tips: bool,
) -> dict[str, list[str]]:
    """Return each predictor's instruction and up to `count` alternatives. Each request has its own tip and runs."""
    instructions = {path: [predictor.instruction] for path, predictor in search.predictors.items()}
    paths = []
    requests = []
    for path, predictor in search.predictors.items():
        tips = shuffle_copy(TIPS, search.rng)
        for index in range(count):
            request_background = dict(background)
            demos = [run.demos[path] for run in shuffle_copy(runs, search.rng) if path in run.demos]
            if demos:
                request_background["good_runs"] = [format_fields(vars(demo)) for demo in demos[:RUNS_PER_PROPOSAL]]
            if use_tips:
                request_background["tip"] = tips[index % len(tips)]
            paths.append(path)
            requests.append(
                {
                    "step": describe_step(path, predictor),
                    "current_instruction": predictor.instruction,
                    "background": request_background,
                }
            )
    original_texts = [search.predictors[path].instruction for path in paths]
    for path, text in zip(paths, proposer.request_instructions(Propose, requests, original_texts), strict=True):
        if text and text not in instructions[path]:
            instructions[path].append(text)
    return instructions
