"""DSPy's module paths, such as `declaim.teleprompt`. Each is a module without a file, which re-exports public names.

They are not files because one of them, `declaim.predict`, has the name of a public function, and others are inside
core packages.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

import declaim
from declaim.compat.replacements import describe_missing_name

_TYPE_NAMES = "Audio Code File History Image Reasoning Tool ToolCalls Type"
_STRING_METRIC_NAMES = "EM F1"  # not exported by `declaim` itself
_METRIC_NAMES = f"{_STRING_METRIC_NAMES} answer_exact_match answer_passage_match normalize_text"

# For each path, the names that `import *` provides. Every other public name can also be imported from it.
EXPORTS_BY_PATH = {
    "adapters": f"Adapter ChatAdapter JSONAdapter TwoStepAdapter XMLAdapter {_TYPE_NAMES}",
    "adapters.base": "Adapter",
    "adapters.chat_adapter": "ChatAdapter",
    "adapters.json_adapter": "JSONAdapter",
    "adapters.two_step_adapter": "TwoStepAdapter",
    "adapters.types": _TYPE_NAMES,
    "adapters.types.audio": "Audio",
    "adapters.types.base_type": "Type",
    "adapters.types.code": "Code",
    "adapters.types.file": "File",
    "adapters.types.history": "History",
    "adapters.types.image": "Image",
    "adapters.types.reasoning": "Reasoning",
    "adapters.types.tool": "Tool ToolCalls",
    "adapters.xml_adapter": "XMLAdapter",
    "clients": "BaseLM Embedder LM configure_cache inspect_history",
    "clients.base_lm": "BaseLM inspect_history",
    "clients.embedding": "Embedder",
    "clients.lm": "LM",
    "evaluate": f"CompleteAndGrounded Evaluate EvaluationResult SemanticF1 {_METRIC_NAMES}",
    "evaluate.auto_evaluation": "CompleteAndGrounded SemanticF1",
    "evaluate.evaluate": "Evaluate EvaluationResult",
    "evaluate.metrics": _METRIC_NAMES,
    "predict": "BestOfN ChainOfThought KNN MultiChainComparison Parallel Predict RLM ReAct Refine Tool majority",
    "predict.aggregation": "majority",
    "predict.chain_of_thought": "ChainOfThought",
    "predict.knn": "KNN",
    "predict.parallel": "Parallel",
    "predict.predict": "Predict",
    "predict.react": "ReAct Tool",
    "primitives": "BaseModule Completions Example Module Prediction",
    "primitives.example": "Example",
    "primitives.module": "Module",
    "primitives.prediction": "Completions Prediction",
    "retrievers": "Embeddings EmbeddingsWithScores",
    "retrievers.embeddings": "Embeddings EmbeddingsWithScores",
    "signatures": "InputField OutputField Signature ensure_signature make_signature",
    "signatures.field": "InputField OutputField",
    "streaming": "StatusMessage StatusMessageProvider StreamListener StreamResponse streamify streaming_response",
    "streaming.messages": "StatusMessage StatusMessageProvider StreamResponse",
    "streaming.streaming_listener": "StreamListener",
    "teleprompt": (
        "BootstrapFewShot BootstrapFewShotWithRandomSearch BootstrapFinetune COPRO Ensemble GEPA KNNFewShot "
        "LabeledFewShot MIPROv2 SIMBA"
    ),
    "teleprompt.bootstrap": "BootstrapFewShot",
    "teleprompt.bootstrap_finetune": "BootstrapFinetune",
    "teleprompt.copro_optimizer": "COPRO",
    "teleprompt.ensemble": "Ensemble",
    "teleprompt.gepa": "GEPA",
    "teleprompt.gepa.gepa": "GEPA ScoreWithFeedback",
    "teleprompt.gepa.gepa_utils": "ScoreWithFeedback",
    "teleprompt.knn_fewshot": "KNNFewShot",
    "teleprompt.mipro_optimizer_v2": "MIPROv2",
    "teleprompt.random_search": "BootstrapFewShotWithRandomSearch",
    "teleprompt.simba": "SIMBA",
    "teleprompt.vanilla": "LabeledFewShot",
    "utils": "BaseCallback DummyLM StatusMessage StatusMessageProvider",
    "utils.asyncify": "asyncify",
    "utils.callback": "BaseCallback",
    "utils.dummies": "DummyLM",
    "utils.exceptions": "AdapterParseError ContextWindowExceededError DSPyError LMError is_retryable_lm_error",
    "utils.saving": "load",
    "utils.syncify": "syncify",
    "utils.usage_tracker": "track_usage",
}
_PATH_ONLY_NAMES = (*_STRING_METRIC_NAMES.split(), "ScoreWithFeedback")


def resolve_attribute(module_name: str, name: str) -> object:
    """Return the attribute `name` of the module `module_name`: a public name, or one of DSPy's submodules."""
    path = module_name.partition(".")[2]
    if name == "__all__":
        return EXPORTS_BY_PATH[path].split()
    if f"{path}.{name}".lstrip(".") in EXPORTS_BY_PATH:
        return import_module(f"{module_name}.{name}")
    if name in dir(declaim):
        return getattr(declaim, name)
    if path and name in _PATH_ONLY_NAMES:
        return getattr(import_module("declaim.compat.aliases"), name)
    raise AttributeError(describe_missing_name(name) or f"module {module_name!r} has no attribute {name!r}")


def find_module_spec(module_name: str) -> ModuleSpec | None:
    """Return the spec of one of DSPy's paths or missing names, and None for any other `module_name`."""
    parent_path, _, name = module_name.partition(".")[2].rpartition(".")
    if module_name.partition(".")[2] in EXPORTS_BY_PATH:
        return ModuleSpec(module_name, _ExportLoader(), is_package=True)
    # `from declaim import X` discards the message of an AttributeError, but first tries to import `declaim.X`.
    if (not parent_path or parent_path in EXPORTS_BY_PATH) and describe_missing_name(name):
        return ModuleSpec(module_name, _MissingNameLoader())
    return None


class _ExportLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(resolve_attribute, module.__name__)
        if module.__name__.removeprefix("declaim.") in dir(declaim):
            sys.modules["declaim"].__class__ = _ExportPreservingPackage


class _MissingNameLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        raise ImportError(describe_missing_name(module.__name__.rpartition(".")[2]))


class _ExportPreservingPackage(ModuleType):
    """Ignores the import system's assignment of a submodule to a public name, such as `declaim.predict`."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (isinstance(value, ModuleType) and name in dir(declaim)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return import_module, (self.__name__,)  # cloudpickle pickles only exact instances of `ModuleType` by name
