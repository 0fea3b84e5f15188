"""Demos agree with the labels, and a search that cannot succeed raises."""

import pytest

import declaim
from declaim import DummyLM, EvaluationError, Example, Predict, field_match

ROWS = [{"message": f"Refund {index}", "team": "billing", "urgent": False} for index in range(40)]


def build_half_right_program():
    return Predict("message -> team, urgent: bool", lm=DummyLM(lambda _: {"team": "tech", "urgent": False}))


@pytest.mark.parametrize("metric", [field_match(), lambda example, prediction: 0.5])
def test_partial_score_with_wrong_output_is_not_bootstrapped(metric):
    tuned = declaim.BootstrapFewShot(metric).compile(build_half_right_program(), trainset=ROWS[:8])
    assert {demo["team"] for demo in tuned.demos} == {"billing"}


def test_metric_threshold_accepts_partial_score():
    optimizer = declaim.BootstrapFewShot(field_match(), metric_threshold=0.5, max_labeled_demos=0)
    assert [demo["team"] for demo in optimizer.compile(build_half_right_program(), trainset=ROWS).demos] == ["tech"] * 4


def test_paraphrase_of_long_label_is_bootstrapped():
    program = Predict("text -> answer", lm=DummyLM(lambda _: {"answer": "the parcel arrived late"}))
    rows = [{"text": "x", "answer": "the parcel arrived two days late and was damaged"}]
    [demo] = declaim.BootstrapFewShot(declaim.answer_f1).compile(program, trainset=rows).demos
    assert demo["answer"] == "the parcel arrived late"


def test_demos_with_corrected_labels_are_removed():
    program = Predict("message -> team", lm=DummyLM(lambda _: {"team": "billing"}))
    old_rows = [{"message": "Refund 0", "team": "tech"}, ROWS[1], {"message": "Crash", "team": "tech"}]
    first = declaim.LabeledFewShot(sample=False).compile(program, trainset=old_rows)
    first = declaim.KNNFewShot(k=1).compile(first, trainset=old_rows)
    second = declaim.optimize(first, trainset=ROWS[:4], metric=field_match())
    for demos in (second.demos, second.nearest.pool):
        assert [demo["message"] for demo in demos] == ["Refund 1", "Crash"]
    assert len(first.demos) == len(first.nearest.pool) == 3


def test_bool_and_list_labels_become_demos():
    labels = ["unknown", True, False, ["yes", "y"]]
    rows = [Example(claim=f"Claim {index}", verdict=label) for index, label in enumerate(labels)]
    program = Predict("claim -> verdict")
    demos = declaim.LabeledFewShot(sample=False).compile(program, trainset=rows).demos
    pool = declaim.KNNFewShot().compile(program, trainset=rows).nearest.pool
    for selected in (demos, pool):
        assert [demo["verdict"] for demo in selected] == ["unknown", "True", "False", "yes"]


def raise_connection_error(*args, **kwargs):
    raise ConnectionError("unreachable")


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda lm: declaim.GEPA(field_match(), max_metric_calls=200, reflection_lm=lm),
        lambda lm: declaim.GEPA(field_match(), max_metric_calls=200, instruction_proposer=raise_connection_error),
        lambda lm: declaim.COPRO(lm, field_match(), breadth=2, depth=1),
    ],
)
def test_search_raises_when_every_proposal_fails(create_optimizer):
    optimizer = create_optimizer(DummyLM(raise_connection_error, num_retries=0))
    with pytest.raises(EvaluationError, match=r"All \d+ proposals failed.*unreachable"):
        optimizer.compile(build_half_right_program(), trainset=ROWS)


@pytest.mark.parametrize("read_result", [lambda result: result.taem, lambda result: 1 / 0])
@pytest.mark.parametrize("optimizer_type", [declaim.GEPA, declaim.BootstrapFewShot, declaim.SIMBA])
def test_defect_in_forward_stops_search_after_ten_rollouts(optimizer_type, read_result):
    messages = []

    class Defective(declaim.Module):
        def __init__(self):
            self.predict = build_half_right_program()

        def forward(self, message):
            messages.append(message)
            return read_result(self.predict(message=message))

    with pytest.raises(EvaluationError, match="first 10 rollouts"):
        optimizer_type(metric=field_match()).compile(Defective(), trainset=ROWS)
    assert len(messages) == 10


@pytest.mark.parametrize("is_approved", [False, True])
def test_destructive_mcp_tool_needs_approval_only_in_search(is_approved):
    server = pytest.importorskip("mcp.server").MCPServer("orders")
    deleted = []

    @server.tool(annotations=pytest.importorskip("mcp.types").ToolAnnotations(destructive_hint=True))
    def delete_order() -> str:
        deleted.append(True)
        return "deleted"

    step = {"next_thought": "", "next_tool_name": "delete_order", "next_tool_args": {}}
    lm = DummyLM(lambda _: {**step, "reasoning": "", "team": "billing"})
    with declaim.ToolSet.mcp(server) as tools:
        agent = declaim.ReAct("message -> team", tools, max_iters=1)
        agent.set_lm(lm)
        optimizer = declaim.BootstrapFewShot(field_match())
        if is_approved:
            with declaim.approving(lambda call: True):
                optimizer.compile(agent, trainset=ROWS[:1])
        else:
            optimizer.compile(agent, trainset=ROWS[:1])
        assert len(deleted) == is_approved
        agent(message="Delete it")
        assert len(deleted) == is_approved + 1
