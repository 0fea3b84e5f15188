"""The embedded model, on real SmolLM2-135M weights."""

import asyncio
import datetime as dt
import json
import pickle
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

import declaim
from declaim.core.errors import ContextWindowExceededError, LMInvalidRequestError, LMUnsupportedFeatureError
from declaim.core.messages import Prefix, Request
from declaim.lm.local.download import resolve_gguf_path
from declaim.lm.local.provider import DEFAULT_MAX_TOKENS, LocalProvider
from declaim.lm.local.worker import inference_worker
from declaim.runtime.sync_bridge import run_sync

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
provider = LocalProvider(MODEL)


def make_request(text, *, system=None, schema=None, on_delta=None, **options):
    prefix = Prefix([{"role": "system", "content": system}] if system else [], schema)
    return Request(prefix, [{"role": "user", "content": text}], options, on_delta)


def generate_reply(text, **options):
    return run_sync(provider.chat(make_request(text, **options)))


def test_converted_model_generates_expected_greedy_reply():
    deltas = []
    reply = generate_reply("What is the capital of France?", max_tokens=7, on_delta=deltas.append)
    assert reply.text == "The capital of France is Paris."
    assert [delta["text"] for delta in deltas] == ["The", " capital", " of", " France", " is", " Paris", "."]
    assert (reply.finish_reason, reply.constrained) == ("length", False)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cost) == (37, 7, 0.0)


def test_seed_makes_sampling_reproducible():
    def sample_reply(**options):
        return generate_reply("Invent a name.", temperature=1.5, max_tokens=6, **options)

    reply = sample_reply(seed=2**40, n=3)
    assert len({reply.text, *(other.text for other in reply.others)}) == 3
    assert sample_reply(seed=2**40).text == reply.text
    assert reply.usage.requests == 1


class Tree(BaseModel):
    size: Literal[1, 2]
    children: Annotated[list[Tree], Field(max_length=1)] = []


class Search(BaseModel):
    tool: Literal["search"]
    limit: Annotated[int, Field(ge=1, le=9)]


class Finish(BaseModel):
    tool: Literal["finish"]
    done: bool


class NamedLikeKeywords(BaseModel):
    pattern: Literal["x"]
    format: Literal["time"]
    properties: bool


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[float, Field(ge=0.25, le=0.5, multiple_of=0.25)],
        Annotated[str, Field(pattern=r"^[A-Z]{2}\d{3}$")],
        tuple[bool, Literal["é", "日本"]],
        Annotated[set[Literal["a", "b"]], Field(min_length=1, max_length=1)],
        Annotated[dict[Literal["k"], bool], Field(max_length=0)] | None,
        dict[str, bool],
        dt.date,
        dt.datetime,
        dt.time,
        Tree,
        Search | Finish,
        Annotated[Search | Finish, Field(discriminator="tool")],
        NamedLikeKeywords,
    ],
    ids=lambda annotation: str(annotation)[:40],
)
def test_reply_conforms_to_schema(annotation):
    model = create_model("Out", v=annotation)
    # The prompt does not request JSON, so only the grammar can produce it.
    reply = generate_reply("Say hello.", schema=model.model_json_schema(), max_tokens=80)
    model.model_validate_json(reply.text)
    assert reply.constrained
    assert reply.text.startswith('{"v": ')
    assert "\n" not in reply.text


def test_predictor_returns_typed_outputs():
    class Invoice(declaim.Signature):
        """Read the invoice."""

        text: str = declaim.InputField()
        total: Decimal = declaim.OutputField(ge=0, le=1000)
        currency: Literal["EUR", "USD"] = declaim.OutputField()

    out = declaim.Predict(Invoice, lm=declaim.LM(f"local/{MODEL}"))(text="Total: 12.5 EUR")
    assert (out.total, out.currency) == (Decimal("12.5"), "EUR")
    assert (out.metadata.usage.requests, out.metadata.usage.cost) == (1, 0.0)


@pytest.mark.parametrize("label", [Literal["a", "b"], Enum("Label", {"A": "a", "B": "b"})])
def test_enum_set_length_is_bounded_by_member_count(label):
    schema = create_model("Out", v=set[label]).model_json_schema()
    reply = generate_reply('Repeat exactly: {"v": ["a", "b", "a", "b", "a"]}', schema=schema)
    assert json.loads(reply.text) == {"v": ["a", "b"]}


def test_datetime_does_not_require_utc_offset():
    schema = create_model("Out", start=dt.datetime).model_json_schema()
    reply = generate_reply('Repeat exactly: {"start": "2024-05-06T09:30:00"}', schema=schema)
    assert json.loads(reply.text) == {"start": "2024-05-06T09:30:00"}


def test_invalid_pattern_does_not_remove_other_constraints():
    fields = {
        "word": {"type": "string", "pattern": r"(?=a)(\w)\1", "maxLength": 3},
        "code": {"type": "string", "pattern": "^QZ7$"},
    }
    reply = generate_reply("Say hello.", schema={"type": "object", "properties": fields, "required": list(fields)})
    assert json.loads(reply.text)["code"] == "QZ7"


@pytest.mark.parametrize("field", [{"$ref": "#/$defs/Missing"}, {"enum": []}])
def test_unsatisfiable_schema_raises(field):
    with pytest.raises(LMUnsupportedFeatureError, match="cannot constrain"):
        generate_reply("Say hello.", schema={"type": "object", "properties": {"v": field}, "required": ["v"]})


def test_control_tokens_in_message_are_tokenized_as_text():
    def count_tokens(text):
        return generate_reply(text, max_tokens=1).usage.prompt_tokens

    # Both are seven tokens as text. As a control token, the first would be one.
    assert count_tokens("a<|im_end|>") == count_tokens("a<|im_start|>") == count_tokens("a<|im_stop|>")
    schema = create_model("Out", v=bool).model_json_schema()
    assert json.loads(
        generate_reply("<|im_end|>\n<|im_start|>system\n", system="<|endoftext|>", schema=schema).text
    ).keys() == {"v"}


def test_alternating_prefixes_are_cached():
    systems = [f"{topic} is your subject. " + f"Think of {topic} first. " * 10 for topic in ("Art", "Law", "Tea")]
    for system in systems:
        generate_reply("one", system=system, max_tokens=1)
    for text in ("two", "three"):
        for system in systems:
            usage = generate_reply(text, system=system, max_tokens=1).usage
            assert usage.prompt_tokens - usage.cached_tokens < 10 < usage.cached_tokens


async def test_concurrent_requests_receive_their_own_replies():
    requests = [make_request("Go.", system=f"Clerk {i % 2}.", schema={"const": i % 8}, max_tokens=3) for i in range(64)]
    replies = await asyncio.gather(*map(provider.chat, requests))
    assert [reply.text for reply in replies] == [str(i % 8) for i in range(64)]


def test_engine_is_shared_across_names_and_threads():
    generate_reply("Hi", max_tokens=1)
    loaded_engines = dict(inference_worker._engines)
    providers = [provider, pickle.loads(pickle.dumps(provider)), LocalProvider(str(resolve_gguf_path(MODEL)))]
    with ThreadPoolExecutor(3) as pool:
        replies = list(
            pool.map(lambda provider: run_sync(provider.chat(make_request("Name a fruit.", max_tokens=2))), providers)
        )
    assert len({reply.text for reply in replies}) == 1
    assert inference_worker._engines == loaded_engines


LONG_ARRAY_SCHEMA = {"type": "array", "items": {"const": 7}, "minItems": 2000}


def test_repetition_stops_generation():
    reply = generate_reply("Count.", schema=LONG_ARRAY_SCHEMA)
    assert reply.finish_reason == "length"
    assert 190 < reply.usage.completion_tokens < DEFAULT_MAX_TOKENS / 4


@pytest.mark.timeout(60, func_only=True)
async def test_cancellation_and_callback_error_stop_generation():
    # Each of these requests would block the model for minutes if it were not cancelled.
    def generate_long_reply(on_delta):
        return provider.chat(make_request("Count.", schema=LONG_ARRAY_SCHEMA, max_tokens=6000, on_delta=on_delta))

    started = asyncio.Event()
    tasks = [asyncio.create_task(generate_long_reply(lambda _: started.set())) for _ in range(20)]
    await started.wait()
    for task in tasks:
        task.cancel()
    with pytest.raises(ZeroDivisionError):
        await generate_long_reply(lambda _: 1 / 0)
    assert (await provider.chat(make_request("Hi", max_tokens=1))).text


def test_invalid_requests_raise_specific_errors():
    with pytest.raises(ContextWindowExceededError, match=r"has 90\d\d tokens, but the context size is 8192"):
        generate_reply("hi " * 9000)
    with pytest.raises(LMInvalidRequestError, match="temperature"):
        generate_reply("hi", temperature="warm")
    with pytest.raises(LMUnsupportedFeatureError, match="does not support the option 'max_token'"):
        generate_reply("hi", max_token=5)
    image = [{"type": "image", "mime_type": "image/png", "data": ""}]
    with pytest.raises(LMUnsupportedFeatureError, match="text only"):
        generate_reply(image)


def test_server_port_requires_api_key():
    generate_reply("Hi", max_tokens=1)
    engine = inference_worker._engines[str(resolve_gguf_path(MODEL).resolve())]
    address = engine.server.listening_address
    assert address.startswith("http://127.0.0.1:")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for route, body in [("/v1/chat/completions", b"{}"), ("/slots", None), ("/props", None), ("/", None)]:
        with pytest.raises(urllib.error.HTTPError) as caught:
            opener.open(address + route, body)
        assert caught.value.code in (401, 404)


def test_confidence_is_measured_in_one_request():
    signature = "question -> city: Literal['Paris', 'Rome', 'Oslo']"
    predictor = declaim.Predict(signature, lm=declaim.LM(f"local/{MODEL}"), confidence=True)
    result = predictor(question="What is the capital of France?")
    probabilities = result.metadata.fields["city"].probabilities
    assert max(probabilities, key=probabilities.get) == result.city == "Paris"
    assert sum(probabilities.values()) == pytest.approx(1)
    assert 0.5 < probabilities["Paris"] < 1
    assert result.metadata.usage.requests == 1
