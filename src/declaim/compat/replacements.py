"""The replacement for each DSPy name that declaim does not have."""

_NAMES_BY_REPLACEMENT = {
    "GEPA or SIMBA": "AvatarOptimizer InferRules",
    "GEPA, which optimizes instructions and tool descriptions but not code": "Flex",
    "MIPROv2": "BootstrapFewShotWithOptuna",
    "a prompt optimizer, then BootstrapFinetune on its result": "BetterTogether",
    "BootstrapFinetune, whose compile() returns when training ends": "TrainingJob",
    "Evaluate: each of result.results has a trace": "bootstrap_trace_data",
    "optimize(), or an optimizer such as MIPROv2": "propose Teleprompter",
    "ReAct or RespAct": "ReActV2",
    "RLM, or an agent whose tools are in code mode, which have their own sandbox": (
        "CodeAct CodeInterpreter FinalOutput InterpreterPool LocalInterpreter ProgramOfThought PythonInterpreter "
        "SandboxSerializable resolve_interpreter_factory"
    ),
    "the trajectory of the result, in which a code error is an observation": "CodeExecutionError CodeInterpreterError",
    "Embeddings(corpus, embedder), or call your own search function in forward": "ColBERTv2 Retrieve dummy_rm",
    "Embedder(function)": "DummyVectorizer",
    "a pydantic model with the four coordinates as fields": "BoundingBox",
    "Predict(..., tools=...), which sends tool results to the model": "ToolCallResults",
    "InputField or OutputField": "OldField OldInputField OldOutputField",
    "alias= on a field, for the name that the model sees": "infer_prefix",
    "type(Signature)": "SignatureMeta",
    "LMError": "LMCollectionLimitError LMUnexpectedError",
    "LMTimeoutError": "LMLockTimeoutError",
    "LMTransportError or LMServerError": "LMStreamAssemblyError",
    "LM(name, provider=...), whose provider receives a Request and returns a Reply": "lm15",
    "logging.getLogger('declaim').setLevel(...)": (
        "configure_dspy_loggers disable_litellm_logging disable_logging enable_litellm_logging enable_logging"
    ),
    "configure(...) at startup, and module.load(path) for learned state": "load_settings",
    "declaim.settings": "dsp",
    "load_examples(path), or pass a Hugging Face dataset as the rows": "datasets",
    "BaseCallback, with configure(callbacks=[...])": "register_callback unregister_callback with_callbacks",
    "inspect_history()": "pretty_print_history",
    "streamify(..., async_streaming=False)": "apply_sync_streaming",
    "urllib.request.urlretrieve": "download",
}
REPLACEMENT_BY_NAME = {
    name: replacement for replacement, names in _NAMES_BY_REPLACEMENT.items() for name in names.split()
}


def describe_missing_name(name: str) -> str | None:
    """Return the error message for a DSPy name that declaim does not have, and None for any other `name`."""
    if name not in REPLACEMENT_BY_NAME:
        return None
    return f"declaim does not have DSPy's {name}. Use {REPLACEMENT_BY_NAME[name]}."
