from types import SimpleNamespace

import pytest

import declaim
from declaim import DummyLM, Example, Parallel, Predict, Prediction


def create_predictor(answer):
    return Predict("question -> answer", lm=DummyLM(lambda _: {"answer": answer}))


def test_ensemble_reduces_its_programs():
    programs = [create_predictor(answer) for answer in "abb"]
    assert declaim.Ensemble(reduce_fn=declaim.majority).compile(programs)(question="?").answer == "b"
    sampled = declaim.Ensemble(size=2, deterministic=True).compile(programs)
    assert len(sampled(question="?")) == 2
    assert all(sampled(question="?") == sampled(question="?") for _ in range(5))


def test_multi_chain_comparison_reads_every_attempt():
    lm = DummyLM([{"rationale": "The second is right.", "answer": "blue"}])
    compare = declaim.MultiChainComparison("question -> answer", M=2, lm=lm)
    attempts = declaim.Completions({"reasoning": ["Grass.", "Sky."], "answer": ["green", "blue"]})
    assert compare(attempts, question="Color?").answer == "blue"
    assert '{"reasoning":"Grass.","answer":"green"}' in lm.history[0]["messages"][-1]["content"]
    with pytest.raises(declaim.InputError, match="M=2"):
        compare(attempts[:1], question="Color?")


def test_knn_returns_the_nearest_example_first():
    rows = [Example(text=text).with_inputs("text") for text in ["red apple", "green pear", "green apple"]]
    assert declaim.KNN(2, rows)(text="green apple")[0] is rows[2]


def test_parallel_nests_and_passes_whole_examples():
    parallel = Parallel(disable_progress_bar=True)
    job = (create_predictor("a"), {"question": "?"})
    first, [second] = parallel([job, (parallel, [job])])
    assert first.answer == second.answer == "a"
    assert Parallel(access_examples=False)([(lambda row: row.label, Example(label=3))]) == [3]


def test_max_errors_stops_a_batch_and_keeps_its_results():
    invert = declaim.module(lambda number: 1 / number)
    rows = [{"number": number} for number in [2, 0, 0, 4]]
    with declaim.context(max_errors=2), pytest.raises(declaim.TooManyErrors) as caught:
        invert.batch(rows, num_threads=1)
    assert caught.value.results[0] == 0.5
    results, failed_rows, errors = invert.batch(iter(rows), return_failed_examples=True)
    assert (results, failed_rows) == ([0.5, None, None, 0.25], rows[1:3])
    assert [type(error) for error in errors] == [ZeroDivisionError] * 2


class EchoLM(declaim.BaseLM):
    finish_reason = "stop"

    def forward(self, prompt=None, messages=None, **options):
        message = SimpleNamespace(content=f"[[ ## answer ## ]]\n{self.model} {options['temperature']}")
        choice = SimpleNamespace(message=message, finish_reason=self.finish_reason)
        return SimpleNamespace(choices=[choice], usage={"prompt_tokens": 3, "completion_tokens": 2})


def test_base_lm_subclass_is_a_backend():
    lm = EchoLM("echo", temperature=0.5).copy(model="copy")
    result = Predict("question -> answer", lm=lm)(question="?")
    assert (result.answer, result.get_lm_usage()["copy"]["total_tokens"]) == ("copy 0.5", 5)
    lm.finish_reason = "length"
    with pytest.raises(declaim.TruncatedReplyError):
        Predict("question -> answer", lm=lm)(question="?")


def test_step_callbacks_nest_in_order():
    events = []

    class Recorder(declaim.BaseCallback):
        pass

    for step in ["compile", "evaluate", "adapter_format", "adapter_parse"]:
        setattr(Recorder, f"on_{step}_start", lambda self, *_, step=step: events.append(step))
        setattr(Recorder, f"on_{step}_end", lambda self, call_id, outputs, exception: events.append(type(outputs)))
    rows = [{"question": "?", "answer": "a"}]
    with declaim.context(callbacks=[Recorder()]):
        program = declaim.LabeledFewShot().compile(create_predictor("a"), trainset=rows)
        declaim.Evaluate(devset=rows, metric=declaim.answer_exact_match)(program)
    expected = ["compile", Predict, "evaluate", "adapter_format", list, "adapter_parse", dict, declaim.EvaluationResult]
    assert events == expected


def test_candidate_programs_are_not_sub_modules():
    rows = [{"question": f"{index}?", "answer": "a"} for index in range(6)]
    optimizer = declaim.BootstrapRS(metric=declaim.answer_exact_match, num_candidate_programs=2)
    program = optimizer.compile(create_predictor("a"), trainset=rows)
    assert program.candidate_programs[0]["program"].dump_state() == program.dump_state()
    assert len(program.predictors()) == 1
    assert not hasattr(create_predictor("a"), "candidate_programs")


def test_signature_state_and_predictor_config():
    source = (
        declaim.make_signature("a -> b", "First.").append_instructions("Second.").with_updated_fields("b", desc="x")
    )
    loaded = declaim.ensure_signature("a -> b").load_state(source.dump_state())
    assert (loaded.instructions, loaded.fields["b"].desc) == ("First.\n\nSecond.", "x")
    predictor = Predict(loaded, demos=[{"a": "1", "b": "2"}], temperature=0)
    predictor.update_config(max_tokens=5)
    predictor.reset()
    assert (predictor.get_config(), predictor.demos) == ({"temperature": 0, "max_tokens": 5}, [])


def test_retrieval_metrics():
    row = Example(question="?", answer=["the Nile"], response="Nile")
    assert declaim.answer_passage_match(row, Prediction(context=["Sand.", "Along the Nile, farms."]))
    assert not declaim.answer_passage_match(row, Prediction(context=["A juvenile crocodile."]))
    judge = declaim.CompleteAndGrounded(lm=DummyLM([{"reasoning": "-", "completeness": 1, "groundedness": 0.25}]))
    assert judge(row, Prediction(response="Nile", context=["Sand."])).score == pytest.approx(0.4)
