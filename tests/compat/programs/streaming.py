"""Stream one field of one predictor, with status messages around a tool call."""

import asyncio

import dspy
from shared_setup import configure_lm, write_result

configure_lm(dspy)


class Pipeline(dspy.Module):
    def __init__(self):
        self.draft = dspy.Predict("question -> answer")
        self.count = dspy.Tool(lambda text: len(text), name="count")
        self.revise = dspy.Predict("draft, length -> answer")

    def forward(self, question):
        draft = self.draft(question=question).answer
        return self.revise(draft=draft, length=self.count(text=draft))


class Status(dspy.streaming.StatusMessageProvider):
    def tool_start_status_message(self, instance, inputs):
        return f"start {instance.name}"

    def tool_end_status_message(self, outputs):
        return f"end {outputs}"


program = Pipeline()
listener = dspy.streaming.StreamListener(signature_field_name="answer", predict=program.revise, predict_name="revise")
stream_program = dspy.streamify(program, stream_listeners=[listener], status_message_provider=Status())


async def collect_items():
    return [item async for item in stream_program(question="Where?")]


items = asyncio.run(collect_items())
chunks = [item for item in items if isinstance(item, dspy.streaming.StreamResponse)]
write_result(
    statuses=[item.message for item in items if isinstance(item, dspy.streaming.StatusMessage)],
    sources=sorted({f"{chunk.predict_name}.{chunk.signature_field_name}" for chunk in chunks}),
    text="".join(chunk.chunk for chunk in chunks),
    is_incremental=len(chunks) > 1,
    ends_with_last_chunk=chunks[-1].is_last_chunk,
    answer=items[-1].answer,
)
