"""Client CPU for a typed call to Bedrock and Vertex AI on loopback, as a ratio to Chat Completions. No signing."""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

from harness import print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.apis import ANTHROPIC, CHAT, GEMINI, split_text
from support.converse import EVENT_STREAM, USAGE, encode_delta, encode_frame, make_reply
from support.http_stub import HttpStub, StubResponse

import declaim

REPLY = '{"answer": "' + "word " * 20 + '"}'
ROUND_COUNT = 9
CALLS_PER_ROUND = 60


def answer_converse(request):
    if not request.path.endswith("-stream"):
        return make_reply(REPLY)
    frames = [encode_delta(0, text=fragment) for fragment in split_text(REPLY)]
    frames += [encode_frame("messageStop", {"stopReason": "end_turn"}), encode_frame("metadata", {"usage": USAGE})]
    return StubResponse(chunks=frames, headers=EVENT_STREAM)


MODELS = {
    "openai/gpt-5.6": (CHAT.make_reply(REPLY), {}),
    "bedrock/us.anthropic.claude-sonnet-5-5": (answer_converse, {}),
    "vertex_ai/gemini-3-flash": (GEMINI.make_reply(REPLY), {"vertex_project": "project"}),
    "vertex_ai/claude-sonnet-5-5": (ANTHROPIC.make_reply(REPLY), {"vertex_project": "project"}),
}


def call_predictor(predictor: declaim.Predict, is_streaming: bool) -> None:
    if is_streaming:
        list(predictor.stream(question="Why?"))
    else:
        predictor(question="Why?")


def measure_models(stub: HttpStub, is_streaming: bool) -> list[float]:
    """Return the median microseconds per call of each model. The server runs on another thread, and is not counted."""
    calls = {}
    for model, (_, options) in MODELS.items():
        lm = declaim.LM(model, api_base=stub.url, api_key="dummy-key", **options)
        calls[model] = partial(call_predictor, declaim.Predict("question -> answer", lm=lm), is_streaming)
    samples = {model: [] for model in MODELS}
    for _ in range(ROUND_COUNT):
        for model, (reply, _) in MODELS.items():
            stub.replies = [reply]
            started_at = time.thread_time()
            for _ in range(CALLS_PER_ROUND):
                calls[model]()
            samples[model].append((time.thread_time() - started_at) / CALLS_PER_ROUND * 1e6)
    return [statistics.median(values) for values in samples.values()]


def main() -> None:
    rows = []
    with HttpStub() as stub:
        for label, is_streaming in (("Plain", False), ("Streamed", True)):
            baseline, *others = measure_models(stub, is_streaming)
            rows.append([label, baseline, *(value / baseline for value in others)])
    print_table("CPU per call: µs for Chat Completions, then ratios to it", ["Call", *MODELS], rows)


if __name__ == "__main__":
    main()
