"""The calls that scaling.py makes through every interface, each at a given size."""

import json
import random
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, create_model

import declaim
from declaim import InputField, OutputField, Predict, Signature

Json = dict[str, Any]

# Synthetic words with a Zipf distribution.
_random = random.Random(0)
WORDS = ["".join(_random.choices("etaoinshrdlucmfwypé", k=_random.randint(2, 9))) for _ in range(20_000)]
_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def generate_words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, cum_weights=_WEIGHTS, k=count))


def generate_prose(characters: int) -> str:
    lines = (f'{generate_words(12, n)}, "{generate_words(2, -n)}" {{{n}}}.' for n in range(characters // 60))
    return "\n".join(lines)[:characters].strip()


@cache
def generate_rows(count: int) -> list[Json]:
    return [{"question": f"{generate_words(14, n)} #{n}", "answer": f"label {n % 7}"} for n in range(count)]


class Job(NamedTuple):
    module: declaim.Module
    inputs: Json
    outputs: Json
    reply: str | None = None  # by default, the outputs as JSON
    tool_calls: Sequence[tuple[str, Json]] = ()  # the name and arguments of each call that precedes the reply
    tool_output: str = ""  # text that the last tool result must contain


FIELD_TYPES = [
    (str, "in stock"),
    (int, 12),
    (float | None, 0.5),
    (Literal["red", "blue"], "blue"),
    (list[str], ["a", "b"]),
]


def build_wide_job(fields: int) -> Job:
    types = {n: FIELD_TYPES[n % len(FIELD_TYPES)] for n in range(fields // 2)}
    declarations = {
        f"input_{n}": (field_type, InputField(desc=generate_words(6, n))) for n, (field_type, _) in types.items()
    }
    declarations |= {
        f"output_{n}": (field_type, OutputField(desc=generate_words(6, n))) for n, (field_type, _) in types.items()
    }
    inputs, outputs = ({f"{side}_{n}": value for n, (_, value) in types.items()} for side in ("input", "output"))
    return Job(Predict(Signature(declarations)), inputs, outputs)


def build_nested_job(levels: int) -> Job:
    model, value = create_model("Leaf", name=str), {"name": "leaf"}
    for level in range(levels - 1):
        model = create_model(f"Level{level}", name=str, weight=float | None, parts=list[model])
        value = {"name": generate_words(3, level), "weight": 1.5, "parts": [value]}
    signature = Signature({"tree": (model, InputField()), "pruned": (model, OutputField())})
    return Job(Predict(signature), {"tree": value}, {"pruned": value})


def build_long_input_job(kilobytes: int) -> Job:
    return Job(Predict("question -> answer"), {"question": generate_prose(kilobytes * 1000)}, {"answer": "yes"})


def build_passages_job(count: int) -> Job:
    inputs = {"passages": [generate_words(30, n) for n in range(count)]}
    return Job(Predict("passages: list[str] -> answer"), inputs, {"answer": "yes"})


def build_demos_job(count: int) -> Job:
    demos = [{"question": generate_words(150, n), "answer": generate_words(20, -n)} for n in range(count)]
    return Job(Predict("question -> answer", demos=demos), {"question": generate_words(14, -1)}, {"answer": "yes"})


def build_nearest_job(count: int) -> Job:
    module = declaim.KNNFewShot(k=8).compile(Predict("question -> answer"), trainset=generate_rows(count))
    return Job(module, {"question": generate_words(14, -1)}, {"answer": "yes"})


def build_long_reply_job(kilobytes: int) -> Job:
    return Job(Predict("question -> answer"), {"question": "Why?"}, {"answer": generate_prose(kilobytes * 1000)})


class Item(BaseModel):
    name: str
    price: int
    sold: bool


def build_records_job(count: int) -> Job:
    signature = Signature({"page": (str, InputField()), "lines": (list[Item], OutputField())})
    lines = [{"name": generate_words(3, n), "price": 1000 + n, "sold": True} for n in range(count)]
    return Job(Predict(signature), {"page": "A catalogue."}, {"lines": lines})


def build_malformed_job(count: int) -> Job:
    job = build_records_job(count)
    lines = "".join(
        f"  {{name: '{line['name']}', 'price': \"{line['price']:,}\", sold: True,}},\n" for line in job.outputs["lines"]
    )
    return job._replace(reply=f"<think>{generate_prose(count * 10)}</think>Sure:\n```json\n{{lines: [\n{lines}]}}\n```")


def look_up(page: int) -> str:
    """Read a page."""
    return f"Page {page}. " + "Nothing of note. " * 30


def build_agent_job(steps: int) -> Job:
    module = Predict("question -> answer", tools=[look_up], max_turns=steps + 1)
    tool_calls = [("look_up", {"page": page}) for page in range(steps)]
    return Job(
        module, {"question": "Which page?"}, {"answer": "none"}, tool_calls=tool_calls, tool_output=f"Page {steps - 1}."
    )


def build_chain_text(steps: int) -> str:
    text = "format: declaim.program\nversion: 1\nsignatures:\n  Edit: {inputs: {text: str}, outputs: {edited: str}}\n"
    text += f"inputs: {{text: str}}\noutputs: {{edited: step{steps}.edited}}\nsteps:\n"
    sources = ["inputs.text", *(f"step{n}.edited" for n in range(1, steps))]
    step = "  step{}: {{module: Predict, signature: Edit, with: {{text: {}}}}}\n"
    return text + "".join(step.format(*step_arguments) for step_arguments in enumerate(sources, 1))


def build_program_file_job(steps: int) -> Job:
    return Job(declaim.Program.from_text(build_chain_text(steps)), {"text": "draft"}, {"edited": "better"})


class Chain(declaim.Module):
    def __init__(self, steps: int) -> None:
        self.steps = [Predict("text -> edited") for _ in range(steps)]

    def forward(self, text: str) -> declaim.Prediction:
        for step in self.steps:
            text = step(text=text).edited
        return declaim.Prediction(edited=text)


def build_chain_job(steps: int) -> Job:
    return Job(Chain(steps), {"text": "draft"}, {"edited": "better"})


class CorpusModule(declaim.Module):
    def __init__(self, corpus: list[Json]) -> None:
        self.corpus = corpus
        self.respond = Predict("passage, question -> answer")

    def forward(self, question: str) -> declaim.Prediction:
        return self.respond(passage=self.corpus[0]["text"], question=question)


def build_corpus_job(documents: int) -> Job:
    corpus = [{"text": row["question"], "tags": [row["answer"]]} for row in generate_rows(documents)]
    return Job(CorpusModule(corpus), {"question": "Where?"}, {"answer": "here"})


def build_xml_job(count: int) -> Job:
    job = build_records_job(count)
    reply = f"<lines>{json.dumps(job.outputs['lines'])}</lines>"
    return job._replace(module=AdapterModule(job.module, declaim.XMLAdapter()), reply=reply)


class AdapterModule(declaim.Module):
    def __init__(self, extract: declaim.Module, adapter: object) -> None:
        self.extract = extract
        self.adapter = adapter

    def forward(self, page: str) -> declaim.Prediction:
        with declaim.context(adapter=self.adapter):
            return self.extract(page=page)


def build_history_job(turn_count: int) -> Job:
    turns = [{"message": generate_words(20, n), "reply": generate_words(80, -n)} for n in range(turn_count)]
    inputs = {"message": "And then?", "history": {"messages": turns}}
    return Job(Predict("message, history: History -> reply"), inputs, {"reply": "Nothing."})


class ThreadedModule(declaim.Module):
    def __init__(self) -> None:
        self.edit = Predict("text -> edited")

    def forward(self, texts: list[str]) -> declaim.Prediction:
        with ThreadPoolExecutor(8) as pool:
            return declaim.Prediction(edited=list(pool.map(lambda text: self.edit(text=text).edited, texts)))


def build_thread_pool_job(call_count: int) -> Job:
    inputs = {"texts": [generate_words(14, n) for n in range(call_count)]}
    return Job(ThreadedModule(), inputs, {"edited": ["better"] * call_count}, reply='{"edited": "better"}')


def generate_labels(count: int) -> list[str]:
    return [f"{WORDS[n % 9]}_{WORDS[1000 + n]}_{n}" for n in range(count)]


def build_label_predictor(labels: Sequence[str], **options: Any) -> Predict:
    fields = {"message": (str, InputField()), "label": (Literal[tuple(labels)], OutputField())}
    return Predict(Signature(fields), **options)


@cache
def generate_labelled_rows(row_count: int, label_count: int) -> list[Json]:
    """Return messages of common words, and of three of the eight words that only their label has."""
    labels = generate_labels(label_count)
    rows = []
    for index in range(row_count):
        label_index = index % label_count
        keywords = random.Random(index).sample(WORDS[10_000 + 8 * label_index :][:8], 3)
        rows.append({"message": " ".join([generate_words(8, index), *keywords]), "label": labels[label_index]})
    return rows


def build_label_confidence_job(label_count: int) -> Job:
    labels = generate_labels(label_count)
    return Job(build_label_predictor(labels, confidence=True), {"message": "Which?"}, {"label": labels[-1]})


def build_records_confidence_job(count: int) -> Job:
    job = build_records_job(count)
    job.module.confidence = True
    return job


def build_sampled_confidence_job(sample_count: int) -> Job:
    labels = generate_labels(10)
    return Job(build_label_predictor(labels, confidence=sample_count), {"message": "Which?"}, {"label": labels[-1]})


def build_cascade_job(module_count: int) -> Job:
    """No module reaches `min_confidence`, so each one runs."""
    labels = generate_labels(10)
    modules = [build_label_predictor(labels) for _ in range(module_count)]
    return Job(declaim.Cascade(*modules, min_confidence=0.999), {"message": "Which?"}, {"label": labels[-1]})


def fit_classifier(rows: Sequence[Json], label_count: int) -> Predict:
    """Run `optimize` with a model that always returns the first label."""
    labels = generate_labels(label_count)
    lm = declaim.DummyLM(lambda _: {"label": labels[0], "proposed_instruction": "Classify the message."})
    options = {"metric": declaim.field_match(), "budget": declaim.Budget(lm_calls=200), "display_progress": False}
    with declaim.context(lm=lm):
        return declaim.optimize(build_label_predictor(labels), trainset=rows, **options)


def build_classifier_job(label_count: int) -> Job:
    """The model's reply is invalid, so the call succeeds only if the classifier answers."""
    *trainset, row = generate_labelled_rows(20 * label_count + 2, label_count)
    return Job(fit_classifier(trainset, label_count), {"message": row["message"]}, {"label": row["label"]}, reply="{}")


def embed_texts(texts: Sequence[str]) -> np.ndarray:
    """Return a random vector for each text, which is the same for equal texts."""
    return np.stack([np.random.default_rng(zlib.crc32(text.encode())).normal(size=384) for text in texts])


class RetrievalModule(declaim.Module):
    def __init__(self, passages: Sequence[str]) -> None:
        self.search = declaim.Embeddings(passages, embed_texts, k=5)
        self.respond = Predict("passages: list[str], question -> answer")

    def forward(self, question: str) -> declaim.Prediction:
        passages = self.search(question).passages
        return declaim.Prediction(answer=self.respond(passages=passages, question=question).answer, source=passages[0])


def build_retrieval_job(passage_count: int) -> Job:
    passages = [row["question"] for row in generate_rows(passage_count)]
    outputs = {"answer": "here", "source": passages[-1]}
    return Job(RetrievalModule(passages), {"question": passages[-1]}, outputs, reply='{"answer": "here"}')


def build_rlm_job(kilobytes: int, step_count: int = 2) -> Job:
    log = generate_prose(kilobytes * 1000)
    scripts = [f"print(log[{index}:].count('e'))" for index in range(step_count - 1)]
    tool_calls = [("run_python", {"code": script}) for script in [*scripts, "SUBMIT(length=len(log))"]]
    module = declaim.RLM("log -> length: int", max_iters=step_count)
    return Job(module, {"log": log}, {"length": len(log)}, reply="{}", tool_calls=tool_calls)


def build_long_rlm_job(step_count: int) -> Job:
    return build_rlm_job(10, step_count)


def build_code_mode_job(call_count: int) -> Job:
    module = Predict("question -> answer", tools=declaim.ToolSet.code_mode([look_up], language="python"))
    tool_calls = [("run_python", {"code": f"[look_up(page=page) for page in range({call_count})][-1]"})]
    tool_output = f"Page {call_count - 1}."
    return Job(module, {"question": "Which page?"}, {"answer": "none"}, tool_calls=tool_calls, tool_output=tool_output)


# Each call's title and its usual size.
CALLS: dict[Callable[[int], Job], tuple[str, int]] = {
    build_wide_job: ("{} fields", 20),
    build_nested_job: ("Records {} deep", 3),
    build_long_input_job: ("An input of {} kB", 100),
    build_passages_job: ("{} passages", 50),
    build_demos_job: ("{} demos", 7),
    build_nearest_job: ("Nearest 8 of {} demos", 5000),
    build_long_reply_job: ("A reply of {} kB", 4),
    build_records_job: ("A reply of {} records", 50),
    build_malformed_job: ("A malformed reply of {} records", 50),
    build_agent_job: ("An agent of {} steps", 10),
    build_chain_job: ("A `forward` of {} steps", 5),
    build_corpus_job: ("A module that holds {} documents", 1000),
    build_program_file_job: ("A program file of {} steps", 5),
    build_xml_job: ("An XML reply of {} records", 50),
    build_history_job: ("A history of {} turns", 20),
    build_thread_pool_job: ("A `forward` with {} calls in a thread pool", 8),
    build_label_confidence_job: ("Confidence over {} labels", 77),
    build_records_confidence_job: ("Confidence of {} records", 10),
    build_sampled_confidence_job: ("Confidence from {} samples", 5),
    build_cascade_job: ("A cascade of {} modules", 2),
    build_classifier_job: ("A classifier of {} labels", 10),
    build_retrieval_job: ("Retrieval among {} passages", 5000),
    build_rlm_job: ("RLM on {} kB", 500),
    build_long_rlm_job: ("RLM of {} steps", 5),
    build_code_mode_job: ("A Python script of {} tool calls", 10),
}
