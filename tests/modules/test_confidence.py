"""`confidence=`, from token probabilities and from samples, and `Cascade`."""

import asyncio
import random
from enum import Enum
from itertools import pairwise

import pytest
from support.http_stub import make_error_reply
from support.loopback_lm import serve_lm
from support.token_logprobs import TRIAGE, build_team_tokens, make_logprob_reply, make_token_lm

import declaim
from declaim import Cascade, ChainOfThought, DummyLM, Predict, get_confidence

BILLING_TOKENS = build_team_tokens(billing=0.75, tech=0.25)


def measure_fields(outputs, *tokens):
    return Predict(f"message -> {outputs}", lm=make_token_lm(*tokens), confidence=True)(message="Hi").metadata.fields


def test_confidence_is_off_by_default():
    with serve_lm('{"team": "tech"}') as (lm, stub):
        result = Predict(TRIAGE, lm=lm)(message="Hi")
    assert "logprobs" not in stub.requests[0].json
    assert (result.metadata.fields["team"].probabilities, get_confidence(result)) == (None, None)


@pytest.mark.parametrize(
    ("annotation", "tokens", "expected"),
    [
        ("Literal['a', 'b']", [' "', {"a": 0.3, "b": 0.1, "Hello": 0.6}, '"}'], {"a": 0.75, "b": 0.25}),
        ("Literal['a', 'b']", [{' "a': 0.5, ' "A': 0.3, ' "b': 0.2}, '"}'], {"a": 0.8, "b": 0.2}),
        ("Literal['a', 'A']", [' "', {"a": 0.6, "A": 0.4}, '"}'], {"a": 0.6, "A": 0.4}),
        (
            "Literal['card_lost', 'card_new', 'fee']",
            [' "', {"card": 0.8, "fee": 0.2}, "_", {"lost": 0.75, "new": 0.25}, '"}'],
            {"card_lost": 0.6, "card_new": 0.2, "fee": 0.2},
        ),
        (
            "Literal['card_lost', 'card_new', 'fee']",
            [' "', {"fee": 0.6, "card": 0.4}, '"}'],
            {"card_lost": 0.2, "card_new": 0.2, "fee": 0.6},
        ),
        ("Literal['pay', 'payment']", [' "', "pay", {'"}': 0.7, "ment": 0.3}], {"pay": 0.7, "payment": 0.3}),
        ("Literal[1, 10]", [" ", "1", {"}": 0.9, "0": 0.1}], {1: 0.9, 10: 0.1}),
        ("bool", [{" false": 0.8, " true": 0.2}, "}"], {True: 0.2, False: 0.8}),
        ("Literal['a'] | None", [{' "': 0.7, " null": 0.3}, "a", '"}'], {"a": 0.7, None: 0.3}),
        # The model began "pay_card", but completed it with a probability of only 0.25.
        (
            "Literal['pay_card', 'fee']",
            [' "', {"pay": 0.8, "fee": 0.2}, "_", {"card": 0.2, "c": 0.05, "bill": 0.75}, '"}'],
            {"pay_card": 0.6, "fee": 0.4},
        ),
        # The grammar forced an unlikely token, and the other label is not among the alternatives.
        ("Literal['a', 'b']", [' "', {"a": 1e-6, "Hello": 0.9}, '"}'], {"a": 0.5, "b": 0.5}),
    ],
)
def test_label_probabilities_follow_the_tokens(annotation, tokens, expected):
    metadata = measure_fields(f"label: {annotation}", '{"label":', *tokens)["label"]
    assert metadata.probabilities == pytest.approx(expected)
    assert metadata.confidence == pytest.approx(max(expected.values()))


def test_probabilities_of_an_aliased_enum_are_keyed_by_member():
    class Size(Enum):
        SMALL = "klein"
        LARGE = "groß"

    fields = {"message": (str, declaim.InputField()), "size": (Size, declaim.OutputField(alias="Größe"))}
    lm = make_token_lm('{"Größe": "', {"gro": 0.9, "k": 0.1}, "ß", '"}')
    result = Predict(declaim.Signature(fields), lm=lm, confidence=True)(message="Hi")
    assert result.metadata.fields["size"].probabilities == pytest.approx({Size.SMALL: 0.1, Size.LARGE: 0.9})


def test_each_field_is_measured_from_its_own_tokens():
    tokens = ['```json\n{"note":', {' "': 0.1}, {'\\"count\\": 42': 0.5}, '", "count": ', {"4": 0.8}, {"2": 0.5}]
    fields = measure_fields("note, count: int", *tokens, {"}": 0.4, ",": 0.1, "0": 0.5}, "\n```")
    assert (fields["note"].confidence, fields["count"].confidence) == pytest.approx((0.5, 0.2))
    assert fields["count"].probabilities is None


def test_marker_replies_are_measured():
    tokens = ["[[ ## team ## ]]\n", "tech", {"\n\n": 0.6, " support": 0.4}, "[[ ## completed ## ]]"]
    team = measure_fields("team: Literal['tech', 'tech support']", *tokens)["team"]
    assert team.probabilities == pytest.approx({"tech": 0.6, "tech support": 0.4})


def test_probabilities_sum_to_one_for_any_tokenization():
    rng = random.Random(0)
    labels = ["a", "ab", "abb", "b", "ba", "é"]
    for _ in range(100):
        text = f'{{"label": "{rng.choice(labels)}"}}'
        cuts = [0, *sorted(rng.sample(range(1, len(text)), rng.randrange(10))), len(text)]
        tokens = [
            {token: rng.uniform(1e-9, 0.25) for token in [text[start:end], *rng.sample([*labels, '"', ' "'], 3)]}
            for start, end in pairwise(cuts)
        ]
        probabilities = measure_fields(f"label: Literal{labels}", *tokens)["label"].probabilities
        assert sum(probabilities.values()) == pytest.approx(1)
        assert min(probabilities.values()) >= 0


def test_agreement_counts_every_sample_and_keeps_the_first_answer():
    answers = [("tech", "Paris"), ("billing", "paris."), ("billing", "Paris"), ("tech", "Rome"), ("billing", "Paris")]
    lm = DummyLM([{"team": team, "city": city} for team, city in answers])
    result = Predict(f"{TRIAGE}, city", lm=lm, confidence=True)(message="Hi")
    assert result.team == "tech"
    assert result.metadata.fields["team"].probabilities == {"billing": 0.6, "tech": 0.4, "sales": 0}
    assert (get_confidence(result), get_confidence(result, ["city"])) == (0.4, 0.8)
    assert result.metadata.usage.requests == 2  # the four samples share one request


def test_an_invalid_sample_counts_as_disagreement():
    lm = DummyLM([{"team": "tech"}, "no idea", {"team": "tech"}, {"team": "tech"}])
    assert get_confidence(Predict(TRIAGE, lm=lm, confidence=4, max_repairs=0)(message="Hi")) == 0.75


def test_a_server_that_rejects_logprobs_is_asked_once_and_then_sampled():
    def reject_logprobs(request):
        return make_error_reply(400, "logprobs is not supported") if "logprobs" in request.json else '{"team": "tech"}'

    with serve_lm(reject_logprobs, temperature=0) as (lm, stub):
        results = [Predict(TRIAGE, lm=lm, confidence=True)(message=message) for message in "ab"]
    assert [(get_confidence(result), result.metadata.usage.requests) for result in results] == [(1, 5), (1, 5)]
    bodies = [request.json for request in stub.requests]
    assert ["logprobs" in body for body in bodies] == [True] + [False] * 10
    assert [body["temperature"] for body in bodies[1:6]] == [0, 1, 1, 1, 1]
    assert len({body["seed"] for body in bodies[2:6]}) == 4


def test_samples_count_against_the_budget():
    with serve_lm('{"team": "tech"}') as (lm, stub), pytest.raises(declaim.BudgetExceeded), declaim.Budget(lm_calls=3):
        Predict(TRIAGE, lm=lm, confidence=True)(message="Hi")
    assert len(stub.requests) <= 3


def test_samples_are_not_streamed():
    lm = DummyLM([{"team": "tech"}, {"team": "sales"}])
    *events, result = Predict(TRIAGE, lm=lm, confidence=2).stream(message="Hi")
    assert "".join(event.text for event in events if isinstance(event, declaim.FieldText)) == "tech"
    assert get_confidence(result) == 0.5


def test_async_and_batch_calls_are_measured():
    predictor = Predict(TRIAGE, lm=make_token_lm(*BILLING_TOKENS), confidence=True)
    results = [asyncio.run(predictor.acall(message="Hi")), *predictor.batch([{"message": "a"}, {"message": "b"}])]
    assert list(map(get_confidence, results)) == pytest.approx([0.75] * 3)


@pytest.mark.parametrize("confidence", [True, 3])
def test_the_cache_and_a_trace_file_reproduce_the_confidence(confidence, tmp_path, monkeypatch):
    monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path))
    replies = [make_logprob_reply(*BILLING_TOKENS), '{"team": "billing"}', '{"team": "tech"}']
    with serve_lm(*replies, cache=True) as (lm, stub):
        predictor = Predict(TRIAGE, lm=lm, confidence=confidence)
        with declaim.capture() as trace:
            live = predictor(message="Hi")
        request_count = len(stub.requests)
        cached = predictor(message="Hi")
        trace.save(tmp_path / "trace.jsonl")
        with declaim.replay(declaim.Trace.load(tmp_path / "trace.jsonl")):
            replayed = predictor(message="Hi")
    expected = 0.75 if confidence is True else 2 / 3
    assert list(map(get_confidence, [live, cached, replayed])) == pytest.approx([expected] * 3)
    assert len(stub.requests) == request_count


def test_reasoning_is_excluded_from_the_overall_confidence():
    lm = make_token_lm('{"reasoning": "', {"Hm": 0.01}, '", "team": "', {"tech": 0.9, "sales": 0.1}, '"}')
    result = ChainOfThought(TRIAGE, lm=lm, confidence=True)(message="Hi")
    assert (get_confidence(result), get_confidence(result, ["reasoning"])) == pytest.approx((0.9, 0.01))


class Router(declaim.Module):
    def __init__(self, convert):
        self.triage = Predict(TRIAGE, lm=make_token_lm(*BILLING_TOKENS), confidence=True)
        self.convert = convert

    def forward(self, message):
        return declaim.Prediction(team=self.convert(self.triage(message=message).team))


def test_a_new_prediction_inherits_the_confidence_of_unchanged_values_only():
    assert get_confidence(Router(str)(message="Hi")) == pytest.approx(0.75)
    assert get_confidence(Router(str.upper)(message="Hi")) is None


@pytest.mark.parametrize("confidence", [0.8, 0, 1, 101, "yes"])
def test_an_invalid_option_is_rejected(confidence):
    with pytest.raises(declaim.ConfigurationError, match="sample count from 2 to 100"):
        Predict(TRIAGE, confidence=confidence)


@pytest.mark.parametrize("module_class", [Predict, declaim.ReAct, declaim.RespAct])
def test_confidence_with_tools_is_rejected(module_class):
    with pytest.raises(declaim.ConfigurationError, match="tools"):
        module_class(TRIAGE, tools=[join_words], confidence=True)


def join_words(words: list[str]) -> str:
    """Join words."""
    return " ".join(words)


def test_saved_state_restores_the_option():
    state = Predict(TRIAGE, confidence=7).dump_state()
    assert Predict(TRIAGE).load_state(state).confidence == 7
    assert Predict(TRIAGE, confidence=True).load_state(Predict(TRIAGE).dump_state()).confidence is True
    next(iter(state["predictors"].values()))["confidence"] = -1
    with pytest.raises(declaim.DataError, match="got -1"):
        Predict(TRIAGE).load_state(state)


def build_cascade(first_lm=None, **options):
    first = Predict(TRIAGE, lm=first_lm or make_token_lm(*BILLING_TOKENS, model="small"))
    return Cascade(first, Predict(TRIAGE, lm=DummyLM({"": {"team": "sales"}}, model="large")), **options)


@pytest.mark.parametrize(
    ("threshold", "team", "models"), [(0.7, "billing", ["small"]), (0.8, "sales", ["small", "large"])]
)
def test_cascade_escalates_below_the_threshold(threshold, team, models):
    result = build_cascade(min_confidence=threshold)(message="Hi")
    assert (result.team, result.metadata.model) == (team, models[-1])
    assert {model: usage.requests for model, usage in result.metadata.usage_by_model.items()} == dict.fromkeys(
        models, 1
    )


def test_cascade_escalates_after_an_invalid_reply_but_not_after_an_exhausted_budget():
    assert build_cascade(DummyLM([]), min_confidence=0)(message="Hi").team == "sales"
    with pytest.raises(declaim.BudgetExceeded), declaim.Budget(lm_calls=1):
        build_cascade(DummyLM([]), min_confidence=0)(message="Hi")


def test_cascade_never_streams_a_rejected_answer():
    *events, result = build_cascade(min_confidence=0.8).stream(message="Hi")
    assert "".join(event.text for event in events if isinstance(event, declaim.FieldText)) == result.team == "sales"


def test_cascade_reports_a_module_without_confidence():
    with pytest.raises(declaim.ConfigurationError, match=r"modules\[0\].*'teem'"):
        build_cascade(min_confidence=0.5, fields=["teem"])(message="Hi")
    with pytest.raises(declaim.ConfigurationError, match=r"modules\[0\].*no confidence"):
        Cascade(Router(str.upper), Router(str), min_confidence=0.5)(message="Hi")


@pytest.mark.parametrize("threshold", [80, -1, float("nan"), None, True])
def test_cascade_rejects_an_invalid_threshold(threshold):
    with pytest.raises(declaim.ConfigurationError, match="min_confidence"):
        build_cascade(min_confidence=threshold)


def test_cascade_is_saved_as_state_and_as_a_pickle(tmp_path):
    cascade = build_cascade(min_confidence=0.8)
    cascade.modules[1].instruction = "Route it."
    copy = build_cascade(min_confidence=0.8).load_state(cascade.dump_state())
    assert [module.instruction == "Route it." for module in copy.modules] == [False, True]
    cascade.save(tmp_path / "cascade", save_program=True)
    assert declaim.load(tmp_path / "cascade", allow_pickle=True)(message="Hi").team == "sales"


@pytest.mark.parametrize("as_program_file", [False, True])
def test_bootstrapping_never_uses_a_rejected_answer_as_a_demo(as_program_file):
    program = build_cascade(min_confidence=0.8)
    if as_program_file:
        models = {f"stage{number}": module.lm for number, module in enumerate(program.modules, 1)}
        program.set_lm(declaim.LM("ollama/unused"))
        program = declaim.Program.from_text(declaim.Program.from_module(program).to_text(), models=models)
    rows = [declaim.Example(message=message, team="sales").with_inputs("message") for message in "ab"]
    optimizer = declaim.BootstrapFewShot(metric=declaim.field_match(), max_labeled_demos=0)
    predictors = optimizer.compile(program, trainset=rows).predictors()
    assert [[demo["team"] for demo in predictor.demos] for predictor in predictors] == [[], ["sales", "sales"]]
