"""The names under which a whole-program pickle refers to the library's classes and functions.

A public name is stored as it is. An internal one has a row here, whose key is part of the file format: when the object
moves or is renamed, change only the row's value.
"""

import pickle
from functools import cache
from operator import attrgetter
from pkgutil import resolve_name
from types import FunctionType

import declaim

INTERNAL_NAMES = {
    "ProseAdapter": "adapters.adapter:ProseAdapter",
    "RLMLoopConfig": "agents.rlm.episode:RLMLoopConfig",
    "ReplTool": "agents.rlm.repl:ReplTool",
    "SubLM": "agents.rlm.sub_lm:SubLM",
    "ToolLoopConfig": "agents.loop_config:ToolLoopConfig",
    "ForwardProvider": "compat.base_lm:ForwardProvider",
    "Calibration": "core.calibration:Calibration",
    "CalibrationBin": "core.calibration:CalibrationBin",
    "CoveragePoint": "core.calibration:CoveragePoint",
    "FieldFailure": "core.errors:FieldFailure",
    "Prefix": "core.messages:Prefix",
    "CheckResult": "core.metadata:CheckResult",
    "FieldMetadata": "core.metadata:FieldMetadata",
    "Repair": "core.metadata:Repair",
    "ClassLabelIndex": "data.columns:ClassLabelIndex",
    "SemicolonOrigin": "data.columns:SemicolonOrigin",
    "LoadedExample": "data.examples:LoadedExample",
    "JsonFloat": "data.json_numbers:JsonFloat",
    "FunctionBackend": "embeddings.embedder:FunctionBackend",
    "HostedBackend": "embeddings.hosted:HostedBackend",
    "LocalBackend": "embeddings.local:LocalBackend",
    "ScoreChange": "evaluation.compare:ScoreChange",
    "Overlap": "evaluation.judges:Overlap",
    "Verdict": "evaluation.judges:Verdict",
    "FieldMatch": "evaluation.metrics:FieldMatch",
    "Grounding": "evaluation.retrieval_metrics:Grounding",
    "Estimate": "evaluation.statistics:Estimate",
    "EmbeddingLM": "lm.embedding_lm:EmbeddingLM",
    "LocalProvider": "lm.local.provider:LocalProvider",
    "RequestOptions": "lm.options:RequestOptions",
    "restore_binding": "lm.provider_binding:restore_binding",
    "Traits": "lm.wire.models:Traits",
    "RowInterruptedError": "modules.batch:RowInterruptedError",
    "Classifier": "modules.classifier.classifier:Classifier",
    "KernelRegression": "modules.classifier.regression:KernelRegression",
    "NearestVote": "modules.classifier.vote:NearestVote",
    "EnsembledProgram": "modules.ensemble:EnsembledProgram",
    "CodeLanguage": "signatures.text_types:CodeLanguage",
    "RequestedToolCall": "tools.tool_calls:RequestedToolCall",
    "PredictorFunction": "modules.decorators:PredictorFunction",
    "FunctionModule": "modules.function_module:FunctionModule",
    "NearestDemos": "modules.knn.demos:NearestDemos",
    "Deferred": "modules.module:Deferred",
    "Chat": "modules.predict:Chat",
    "Converted": "modules.wrappers:Converted",
    "Mapped": "modules.wrappers:Mapped",
    "WithMetadata": "modules.wrappers:WithMetadata",
    "CandidateScore": "optimizers.report:CandidateScore",
    "ProgramPlan": "program_files.builder:ProgramPlan",
    "ConfidenceCondition": "program_files.dataflow:ConfidenceCondition",
    "FieldReference": "program_files.dataflow:FieldReference",
    "StepWiring": "program_files.dataflow:StepWiring",
    "UnquotedScalar": "program_files.scalars:UnquotedScalar",
    "HostFunction": "program_files.steps:HostFunction",
    "BudgetUsage": "runtime.budget:BudgetUsage",
    "CallLog": "runtime.call_log:CallLog",
    "CompiledSignature": "signatures.compiled:CompiledSignature",
    "InputValidator": "signatures.compiled:InputValidator",
    "OutputValidator": "signatures.compiled:OutputValidator",
    "Field": "signatures.fields:Field",
    "SignatureField": "signatures.fields:SignatureField",
    "SignatureMeta": "signatures.signature:SignatureMeta",
    "create_signature_class": "signatures.signature:create_signature_class",
    "FieldSetValidator": "signatures.validator:FieldSetValidator",
    "ScriptedProvider": "testing.dummy_lm:_ScriptedProvider",
    "ScriptTool": "tools.code_mode.base:ScriptTool",
    "CodeTool": "tools.code_mode.js_tool:JavaScriptTool",
    "PythonTool": "tools.code_mode.python_tool:PythonTool",
    "ToolParameters": "tools.parameters:ToolParameters",
    "get_omitted_marker": "tools.parameters:get_omitted_marker",
    "serialize_tool_value": "tools.result_formatting:serialize_tool_value",
    "ErrorRecord": "tracing.trace:ErrorRecord",
    "LMCallRecord": "tracing.trace:LMCallRecord",
    "ToolRun": "tracing.trace:ToolRun",
}


@cache
def _get_stored_names_by_path() -> dict[str, str]:
    return {f"declaim.{path}": stored_name for stored_name, path in INTERNAL_NAMES.items()}


def get_stored_name(value: type | FunctionType) -> str | None:
    """Return the stored name of a library class or function, or None if it has none."""
    if not str(value.__module__).startswith("declaim.") or "<" in value.__qualname__:
        return None
    name, separator, member = value.__qualname__.partition(".")
    stored_name = _get_stored_names_by_path().get(f"{value.__module__}:{name}", name) + separator + member
    try:
        return stored_name if resolve_stored_name(stored_name) is value else None
    except pickle.UnpicklingError:
        return None


def resolve_stored_name(stored_name: str) -> object:
    """Return the class or function that `stored_name` identifies. A dotted name identifies a member of a class."""
    name, _, member = stored_name.partition(".")
    if name in INTERNAL_NAMES:
        owner = resolve_name(f"declaim.{INTERNAL_NAMES[name]}")
    elif name in dir(declaim):
        owner = getattr(declaim, name)
    else:
        raise pickle.UnpicklingError(f"it refers to {stored_name!r}, which this version of declaim does not define")
    return attrgetter(member)(owner) if member else owner
