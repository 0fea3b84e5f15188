"""Serve a program with FastAPI, as one response and as server-sent events."""

import json

import dspy
from dspy.streaming import streaming_response
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from shared_setup import configure_lm, write_result

configure_lm(dspy)
dspy.settings.configure(async_max_workers=4)
program = dspy.Predict("question -> answer")
call_program = dspy.asyncify(program)
stream_program = dspy.streamify(program)
app = FastAPI()


@app.get("/predict")
async def predict(question: str):
    return (await call_program(question=question)).toDict()


@app.get("/stream")
async def stream(question: str):
    return StreamingResponse(streaming_response(stream_program(question=question)), media_type="text/event-stream")


with TestClient(app) as client:
    body = client.get("/predict", params={"question": "Where?"}).json()
    *_, final_event, end_event = client.get("/stream", params={"question": "Where?"}).text.strip().split("\n\n")
write_result(body=body, final_event=json.loads(final_event.removeprefix("data: ")), end_event=end_event)
