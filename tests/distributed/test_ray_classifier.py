from support.topics import UNRELATED_MESSAGE, build_rows, optimize_route

import declaim


def test_classifier_is_selected_and_answers_on_workers():
    def embed_letters(texts):
        return [[text.count(letter) for letter in "abcdefghijklmnopqrstuvwxyz"] for text in texts]

    with declaim.context(lm=declaim.DummyLM({"": {"topic": "account"}})):
        program = optimize_route(
            build_rows(60),
            declaim.Predict("message -> topic: Literal['billing', 'shipping', 'account']"),
            metric=lambda example, prediction: example.topic == prediction.topic,
            embedder=embed_letters,
            ray=2,
        )
        with declaim.capture() as trace:
            rows = [{"message": "please refund invoice charge today"}, {"message": UNRELATED_MESSAGE}]
            results = declaim.forward_all(program, rows, ray=2)
    assert [result.topic for result in results] == ["billing", "account"]
    assert sorted(span.outputs["answered"] for span in trace.named("Classifier")) == [False, True]
