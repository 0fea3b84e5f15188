import enum
import json
import subprocess
import sys
import zlib
from pathlib import Path
from typing import Literal

import pytest
from support.http_stub import HttpStub
from support.served import run_server
from support.topics import (
    UNRELATED_MESSAGE,
    CountingModel,
    Route,
    build_rows,
    embed_words,
    match_topic,
    optimize_route,
)

import declaim

MESSAGE = "please refund invoice charge today"
with_each_method = pytest.mark.parametrize("embedder", [None, embed_words], ids=["vote", "regression"])


@pytest.fixture
def weak_model():
    model = CountingModel(lambda message: "account")
    with declaim.context(lm=model.lm):
        yield model


def get_hashed_topic(message):
    return ["billing", "shipping", "account"][zlib.crc32(message.encode()) % 3]


@with_each_method
def test_classifier_replaces_weak_model_except_on_unlike_inputs(weak_model, embedder):
    program = optimize_route(build_rows(120), embedder=embedder)
    report = declaim.report_of(program)
    assert report.before.mean < 60 and report.baseline.mean == 100 and report.model_share < 0.1
    assert "No model" in report.summary() and "Classifier: " in report.diff
    weak_model.messages.clear()
    prediction = program(message=MESSAGE)
    assert (prediction.topic, prediction.metadata.model, weak_model.messages) == ("billing", "classifier", [])
    field = prediction.metadata.fields["topic"]
    assert field.confidence == max(field.probabilities.values()) > 0.8
    assert sum(field.probabilities.values()) == pytest.approx(1)
    for message in (UNRELATED_MESSAGE, " ", MESSAGE * 1000):
        assert program(message=message).metadata.model != "classifier"
    assert len(weak_model.messages) == 3


@with_each_method
def test_model_is_kept_when_labels_cannot_be_learned(embedder):
    """A classifier that saw its own validation rows would score 100 here."""
    rows = [{**row, "topic": get_hashed_topic(row["message"])} for row in build_rows(120)]
    with declaim.context(lm=CountingModel(get_hashed_topic).lm):
        program = optimize_route(rows, embedder=embedder)
    report = declaim.report_of(program)
    assert program.classifier is None
    assert report.model_share == 1 and report.baseline.mean < 70


def test_classifier_wins_a_tie_with_the_model():
    with declaim.context(lm=CountingModel().lm):
        report = declaim.report_of(optimize_route(build_rows(120)))
    assert report.after.mean == 100 and report.model_share < 0.1


def test_second_search_removes_an_outdated_classifier(weak_model):
    program = optimize_route(build_rows(120))
    rows = [{**row, "topic": get_hashed_topic(row["message"])} for row in build_rows(120)]
    weak_model.get_topic = get_hashed_topic
    assert optimize_route(rows, program).classifier is None


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([{**row, "topic": "billing"} for row in build_rows(60)], "every training row has the labels"),
        (build_rows(12), "it needs 16 distinct training rows"),
    ],
)
def test_report_explains_a_missing_classifier(weak_model, rows, reason):
    program = optimize_route(rows)
    assert program.classifier is None
    assert reason in declaim.report_of(program).summary()


def test_rows_with_empty_text_or_an_unknown_label_are_not_fitted(weak_model):
    rows = [*build_rows(100), {"message": "", "topic": "billing"}, {"message": "sue you", "topic": "legal"}]
    examples = [declaim.Example(**row).with_inputs("message") for row in rows]
    classifier = optimize_route(examples).classifier
    assert len(classifier.classes) == 3 and not {"", "sue you"} & set(classifier.estimator.texts)


def test_predictor_with_transformed_inputs_gets_no_classifier(weak_model):
    class Reversed(declaim.Module):
        def __init__(self):
            self.route = declaim.Predict(Route)

        def forward(self, message):
            return self.route(message=message[::-1])

    program = optimize_route(build_rows(80), Reversed())
    assert program.route.classifier is None
    assert "own inputs" in declaim.report_of(program).summary()


def test_enum_and_bool_outputs_keep_their_types_through_saved_state(tmp_path):
    topic_type = enum.Enum("Topic", ["billing", "shipping", "account"])
    signature = declaim.Signature(
        {
            "message": (str, declaim.InputField()),
            "topic": (topic_type, declaim.OutputField()),
            "is_money": (bool, declaim.OutputField()),
        }
    )
    rows = [{**row, "topic": topic_type[row["topic"]], "is_money": row["topic"] == "billing"} for row in build_rows(80)]
    with declaim.context(lm=declaim.DummyLM({"": {"topic": 3, "is_money": False}})):
        optimize_route(rows, declaim.Predict(signature)).save(tmp_path / "state.json")
    prediction = declaim.Predict(signature).load(tmp_path / "state.json")(message=MESSAGE)
    assert prediction.topic is topic_type.billing and prediction.is_money is True


def test_model_answers_what_the_classifier_cannot(weak_model):
    program = optimize_route(build_rows(120))
    assert program(message=MESSAGE, lm=weak_model.lm).topic == "account"
    assert program(message=MESSAGE, config={"n": 2}).topic == "account"
    assert program(message=MESSAGE).topic == "billing"
    with pytest.raises(declaim.InputError):
        program(mesage=MESSAGE)
    for output in (
        (Literal["billing", "shipping", "account"], declaim.OutputField(asserts={"no": "this != 'billing'"})),
        (Literal["account", "legal"], declaim.OutputField()),
    ):
        program.signature = declaim.Signature({"message": (str, declaim.InputField()), "topic": output})
        assert program(message=MESSAGE).topic == "account"


@with_each_method
async def test_async_batched_streamed_and_traced_calls(weak_model, embedder, tmp_path):
    program = optimize_route(build_rows(120), embedder=embedder)
    with declaim.capture(tmp_path / "trace.jsonl"):
        assert (await program.acall(message=MESSAGE)).topic == "billing"
        await program.acall(message=UNRELATED_MESSAGE)
    spans = declaim.Trace.load(tmp_path / "trace.jsonl").named("Classifier")
    assert [span.outputs["answered"] for span in spans] == [True, False]
    results = program.batch([{"message": MESSAGE}, {"message": UNRELATED_MESSAGE}])
    assert [result.topic for result in results] == ["billing", "account"]
    *events, result = [event async for event in program.astream(message=MESSAGE)]
    assert "".join(event.text for event in events if isinstance(event, declaim.FieldText)) == result.topic == "billing"


def test_served_program_answers_from_its_classifier(weak_model):
    program = optimize_route(build_rows(120))
    program.lm = weak_model.lm
    with run_server(declaim.create_app(program)) as client:
        responses = [client("/run", {"message": message}).json for message in (MESSAGE, UNRELATED_MESSAGE)]
    assert [response["topic"] for response in responses] == ["billing", "account"]


@with_each_method
def test_state_program_file_and_pickle_give_the_same_answers(weak_model, embedder, tmp_path):
    program = optimize_route(build_rows(120), embedder=embedder)
    program.save(tmp_path / "state.json")
    program.save(tmp_path / "pickled", save_program=True)
    declaim.Program.from_module(program).save(tmp_path / "route.yaml")
    copies = [
        declaim.Predict(Route).load(tmp_path / "state.json", embedder=embedder),
        declaim.Program.load(tmp_path / "route.yaml", embedder=embedder),
        declaim.load(tmp_path / "pickled", allow_pickle=True),
    ]
    expected = program(message=MESSAGE).metadata.fields["topic"].confidence
    for copy in copies:
        assert copy(message=MESSAGE).metadata.fields["topic"].confidence == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "AAAA"}, "`weights` must be base64"),
        ({"vectors": None}, "both or neither"),
        ({"classes": ['{"topic": "billing"}', '{"topic": "legal"}']}, "legal"),
        ({"min_confidence": float("nan")}, "min_confidence"),
        ({"method": "vote", "class_indexes": [7]}, "class_indexes"),
        ({"embedder": {"model": "openai/other", "api_base": "http://127.0.0.1:9"}}, "would send text to a host"),
    ],
)
def test_corrupt_or_redirecting_state_is_rejected(weak_model, changes, message):
    state = json.loads(json.dumps(optimize_route(build_rows(60), embedder=embed_words).dump_state()))
    next(iter(state["predictors"].values()))["classifier"] |= changes
    with pytest.raises(declaim.DataError, match=message):
        declaim.Predict(Route).load_state(state, embedder=embed_words)


def test_text_that_exceeds_the_embedders_context_goes_to_the_model(weak_model):
    def embed_short_texts(texts):
        if any(len(text) > 100 for text in texts):
            raise declaim.ContextWindowExceededError("too long")
        return embed_words(texts)

    rows = [*build_rows(80), *({"message": MESSAGE * count, "topic": "billing"} for count in range(4, 9))]
    program = optimize_route(rows, embedder=embed_short_texts)
    assert [program(message=message).topic for message in (MESSAGE, MESSAGE * 4)] == ["billing", "account"]


def test_regression_on_more_rows_than_its_support(weak_model, monkeypatch):
    monkeypatch.setattr("declaim.modules.classifier.regression.MAX_SUPPORT_ROWS", 40)
    program = optimize_route(build_rows(200), embedder=embed_words)
    assert len(program.classifier.estimator.texts) == 40
    assert declaim.Evaluate(devset=build_rows(50, seed=1), metric=match_topic)(program).score > 90


def test_vote_needs_no_extra():
    script = """
import sys
sys.modules["numpy"] = None
import declaim
from support.topics import CountingModel, Route, build_rows, optimize_route
declaim.configure(lm=CountingModel().lm)
assert declaim.Predict(Route).load_state(optimize_route(build_rows(60)).dump_state()).classifier
for call in (
    lambda: optimize_route([], embedder=len),
    lambda: declaim.Distill().compile(declaim.Predict(Route), trainset=build_rows(9)),
):
    try:
        call()
    except declaim.DeclaimError as error:
        print(error)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert result.stdout.count("declaim[classifier]") == 2, result.stderr


LONG_POLICY = "Route each message to the team that the handbook names. " * 400


@pytest.mark.parametrize(
    ("policy", "other_policy_count", "optimizer"),
    [(LONG_POLICY, 0, "optimize"), (LONG_POLICY, 20, "optimize"), ("v1", 0, "optimize"), (LONG_POLICY, 0, "Distill")],
    ids=["long", "long in most rows", "short", "distilled"],
)
def test_classifier_answers_only_for_the_constant_input_of_its_rows(policy, other_policy_count, optimizer):
    rows = [{**row, "policy": policy} for row in build_rows(400)]
    for row in rows[:other_policy_count]:
        row["policy"] = "Route by language."
    program = declaim.Predict(Route.prepend("policy", declaim.InputField()))
    with declaim.context(lm=CountingModel().lm):
        if optimizer == "Distill":
            optimized = declaim.Distill(min_agreement=0.9).compile(program, trainset=rows)
        else:
            optimized = optimize_route(rows, program)
        loaded = program.deepcopy().load_state(optimized.dump_state())
        for predictor in (optimized, loaded, declaim.Program.from_module(optimized)):
            assert predictor(policy=policy, message=MESSAGE).metadata.model == "classifier"
            assert predictor(policy=policy, message=UNRELATED_MESSAGE).metadata.model != "classifier"
            assert predictor(policy=f"{policy}2", message=MESSAGE).metadata.model != "classifier"


def test_added_label_removes_classifier(weak_model):
    program = optimize_route(build_rows(120))
    program.signature = program.signature.with_instructions("Route it.")
    assert program(message=MESSAGE).metadata.model == "classifier"
    program.signature = Route.with_updated_fields("topic", Literal["billing", "shipping", "account", "refunds"])
    assert program(message=MESSAGE).metadata.model != "classifier"


def shift_topic(row):
    return {**row, "topic": {"billing": "shipping", "shipping": "account", "account": "billing"}[row["topic"]]}


@with_each_method
@pytest.mark.parametrize("optimizer", ["optimize", "LabeledFewShot"])
def test_corrected_labels_replace_those_of_an_earlier_classifier(weak_model, embedder, optimizer):
    rows = build_rows(120)
    state = optimize_route(list(map(shift_topic, rows)), embedder=embedder).dump_state()
    program = declaim.Predict(Route).load_state(state, embedder=embedder)
    if optimizer == "optimize":
        corrected = optimize_route(rows, program, embedder=embedder, budget=declaim.Budget(lm_calls=3))
    else:
        corrected = declaim.LabeledFewShot().compile(program, trainset=rows)
    assert (corrected(message=MESSAGE).topic, corrected(message=MESSAGE).metadata.model) == ("billing", "classifier")
    assert program(message=MESSAGE).topic == "shipping"


@with_each_method
def test_earlier_classifier_is_scored_without_the_rows_that_it_memorized(weak_model, embedder, caplog):
    rows = [shift_topic(row) if index % 3 == 0 else row for index, row in enumerate(build_rows(150))]
    rows = list({row["message"]: row for row in rows}.values())
    program = optimize_route(rows, embedder=embedder)
    evaluate = declaim.Evaluate(devset=rows, metric=match_topic, display_progress=False)
    report = declaim.report_of(optimize_route(rows, program, embedder=embedder, valset=rows, budget=None))
    assert report.before.mean < 80 < evaluate(program).score
    assert "other labels" not in caplog.text


def test_classifier_loads_with_the_options_of_its_embedder(weak_model):
    def create_embeddings(request):
        vectors = embed_words(request.json["input"])
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"data": data, "usage": {"prompt_tokens": 1, "total_tokens": 1}}

    with HttpStub(create_embeddings) as stub:
        embedder = declaim.Embedder("openai/stub", api_base=f"{stub.url}/v1", dimensions=128)
        program = optimize_route(build_rows(120), embedder=embedder)
        from_state = declaim.Predict(Route).load_state(program.dump_state(), embedder=embedder)
        from_file = declaim.Program.from_text(declaim.Program.from_module(program).to_text(), embedder=embedder)
        assert from_state(message=MESSAGE).metadata.model == from_file(message=MESSAGE).metadata.model == "classifier"


def test_nearest_demos_load_with_the_embedder_argument(weak_model):
    optimizer = declaim.KNNFewShot(k=2, vectorizer=embed_words)
    program = optimizer.compile(declaim.Predict(Route), trainset=build_rows(20))
    with pytest.raises(declaim.DataError, match="Pass embedder= to load"):
        declaim.Predict(Route).load_state(program.dump_state())
    loaded = declaim.Predict(Route).load_state(program.dump_state(), embedder=embed_words)
    assert loaded.build_chat(message=MESSAGE) == program.build_chat(message=MESSAGE)


def test_evaluation_reports_the_only_row_that_reached_a_failing_model(weak_model):
    def reject_request(messages):
        raise declaim.ContextWindowExceededError("The prompt is too long.")

    program = optimize_route(build_rows(120))
    program.set_lm(declaim.DummyLM(reject_request))
    rows = [{"message": message, "topic": "billing"} for message in (MESSAGE, UNRELATED_MESSAGE)]
    result = declaim.Evaluate(devset=rows, metric=match_topic, display_progress=False)(program)
    assert (result.score, len(result.failures)) == (50, 1)


def test_each_candidate_program_has_its_own_classifier_and_demos(weak_model):
    optimized = optimize_route(build_rows(120))
    programs = {candidate["label"]: candidate["program"] for candidate in optimized.candidate_programs}
    assert (programs["original"].classifier, programs["original"].nearest) == (None, None)
    winner = programs[declaim.report_of(optimized).winner]
    message = optimized.classifier.estimator.texts[0]
    assert winner(message=message).metadata.fields == optimized(message=message).metadata.fields
