"""How each library does a workload: a function from input text to an object with the output field.

Each builder imports only its own library. With no `url`, declaim and DSPy get an in-process model that answers at once.
"""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from workloads import TAG, TAG_PLACEHOLDER, Workload, format_xml

MODEL, KEY = "gpt-4o-mini", "dummy"
CONNECTIONS = 1000
Call = Callable[[str], Any]


def map_result(call: Call, extract: Callable[[Any], Any], mode: str) -> Call:
    async def call_async(text: str) -> Any:
        return extract(await call(text))

    return call_async if mode == "async" else lambda text: extract(call(text))


def build_predictor(library: Any, work: Workload) -> Any:
    """The same code builds declaim's program and DSPy's."""
    output_type = type(work.output).model_fields[work.output_name].annotation
    fields = {work.input_name: (str, library.InputField()), work.output_name: (output_type, library.OutputField())}
    program = library.Predict(library.Signature(fields, work.instruction))
    program.demos = [library.Example(**{work.input_name: text}, **dict(output)) for text, output in work.demos]
    return program


def wrap_program(program: Any, work: Workload, mode: str) -> Call:
    if mode == "stream":
        return lambda text: list(program.stream(**{work.input_name: text}))[-1]
    call = program.acall if mode == "async" else program
    return lambda text: call(**{work.input_name: text})


def build_declaim_program(work: Workload, url: str, model: str = f"openai/{MODEL}", **options: Any) -> Any:
    import declaim
    from declaim import Capabilities, Reply, Request, Usage

    reply = work.reply(markers=False)

    class Instant:
        def capabilities(self) -> Capabilities:
            return Capabilities(structured_output=True, instant=True)

        def chat(self, request: Request) -> Reply:
            tag = TAG.search(request.messages[-1]["content"])[0]
            return Reply(reply.replace(TAG_PLACEHOLDER, tag), Usage(20, 5), constrained=True)

    program = build_predictor(declaim, work)
    if url:
        program.lm = declaim.LM(model, api_base=url, api_key=KEY, **options)
    else:
        program.lm = declaim.LM("instant", provider=Instant())
    return program


def build_declaim_call(work: Workload, url: str, mode: str) -> Call:
    return wrap_program(build_declaim_program(work, url), work, mode)


def build_dspy_call(work: Workload, url: str, mode: str, *, tuned: bool = False) -> Call:
    """The cache is off in both forms: no input repeats, so it could only cost."""
    import dspy
    from dspy.lm15 import Message, Response, RouterConfig, TextPart, Usage

    reply = format_xml(work.output.model_dump(mode="json"))

    class Instant:
        def complete(self, request: Any) -> Response:
            message = Message.assistant(
                [TextPart(reply.replace(TAG_PLACEHOLDER, TAG.search(request.messages[-1].text)[0]))]
            )
            usage = Usage(input_tokens=20, output_tokens=5, total_tokens=25)
            return Response(id=None, model="instant", message=message, finish_reason="stop", usage=usage)

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    options = {"api_base": url, "api_key": KEY} if url else {"engine": Instant()}
    if tuned:  # no history, trace or type warnings, a fixed engine, and a larger pool
        from dspy.clients.engines import AsyncLM15Engine, LM15Engine

        name = "openai-chat"
        router = RouterConfig(env={}, api_keys={name: KEY}, base_urls={name: url}, max_connections=CONNECTIONS)
        options = {"engine": LM15Engine(router), "async_engine": AsyncLM15Engine(router)}
        dspy.configure(disable_history=True, max_trace_size=0, warn_on_type_mismatch=False)
    dspy.configure(lm=dspy.LM(f"openai/{MODEL}", model_type="chat", cache=False, **options))
    return wrap_program(build_predictor(dspy, work), work, mode)


BAML_SOURCE = """
generator target {
  output_type "python/pydantic"
  output_dir "../"
  version "%(version)s"
}
client<llm> Stub {
  provider openai
  options {
    model "%(model)s"
    api_key "%(key)s"
    base_url env.STUB_URL
  }
}
enum Severity {
  Low
  Medium
  High
}
class Finding {
  title string
  quote string
  severity Severity
  confidence float
  line int
}
class Report {
  findings Finding[]
}
class Answer {
  answer string
}
function Run(text: string) -> %(output)s {
  client Stub
  prompt #"
%(prompt)s
  "#
}
"""


def build_baml_call(work: Workload, url: str, mode: str) -> Call:
    import subprocess
    from importlib.metadata import version
    from pathlib import Path

    turns = [*work.chat(), {"role": "user", "content": "{{ text }}"}]
    turns[0]["content"] += "\n{{ ctx.output_format }}"
    prompt = "\n".join(f'{{{{ _.role("{turn["role"]}") }}}}\n{turn["content"]}' for turn in turns)
    names = {"version": version("baml-py"), "model": MODEL, "key": KEY, "output": type(work.output).__name__}
    source = Path(sys.prefix, "generated", work.name, "baml_src")
    source.mkdir(parents=True, exist_ok=True)
    (source / "main.baml").write_text(BAML_SOURCE % {**names, "prompt": prompt})
    subprocess.run([Path(sys.executable).with_name("baml-cli"), "generate", "--from", source], check=True)
    os.environ["STUB_URL"] = url
    sys.path.insert(0, str(source.parent))
    client = importlib.import_module(f"baml_client.{'async' if mode == 'async' else 'sync'}_client").b

    def call_streaming(text: str) -> Any:
        stream = client.stream.Run(text)
        list(stream)
        return stream.get_final_response()

    return call_streaming if mode == "stream" else client.Run


def build_pydantic_ai_call(work: Workload, url: str, mode: str) -> Call:
    from pydantic_ai import Agent, ModelRequest, ModelResponse, TextPart, UserPromptPart
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(model, output_type=type(work.output), instructions=work.instruction)
    demos = []
    for text, output in work.demos:
        demos += [ModelRequest([UserPromptPart(text)]), ModelResponse([TextPart(output.model_dump_json())])]
    run = partial(agent.run if mode == "async" else agent.run_sync, message_history=demos)
    return map_result(run, lambda result: result.output, mode)


def build_openai_call(work: Workload, url: str, mode: str) -> Call:
    import openai

    completions = (openai.AsyncOpenAI if mode == "async" else openai.OpenAI)(base_url=url, api_key=KEY).chat.completions
    chat = work.chat()

    def call(text: str) -> Any:
        messages = [*chat, {"role": "user", "content": text}]
        if mode != "stream":
            return completions.parse(model=MODEL, messages=messages, response_format=type(work.output))
        with completions.stream(model=MODEL, messages=messages, response_format=type(work.output)) as stream:
            return stream.get_final_completion()

    return map_result(call, lambda completion: completion.choices[0].message.parsed, mode)


def build_aiohttp_call(work: Workload, url: str, mode: str) -> Call:
    """The floor, not a peer: a body that is encoded once, one POST and one pydantic validation. Async only."""
    import aiohttp
    from pydantic_core import from_json, to_json

    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    session = aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=CONNECTIONS))
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "reply", "schema": work.output.model_json_schema()},
    }
    body_prefix = to_json({"model": MODEL, "response_format": response_format, "messages": work.chat()}).removesuffix(
        b"]}"
    )

    async def call(text: str) -> Any:
        body = b"%b,%b]}" % (body_prefix, to_json({"role": "user", "content": text}))
        async with session.post(f"{url}/chat/completions", data=body) as response:
            reply = from_json(await response.read())
        return work.output.model_validate_json(reply["choices"][0]["message"]["content"])

    return call


# By name: the environment that it runs in, and its builder.
LIBRARIES: dict[str, tuple[str, Callable[[Workload, str, str], Call]]] = {
    "declaim": ("declaim", build_declaim_call),
    "DSPy": ("dspy", build_dspy_call),
    "DSPy tuned": ("dspy", partial(build_dspy_call, tuned=True)),
    "BAML": ("baml", build_baml_call),
    "pydantic-ai": ("pydantic-ai", build_pydantic_ai_call),
    "OpenAI SDK": ("openai", build_openai_call),
    "bare aiohttp": ("declaim", build_aiohttp_call),
}
