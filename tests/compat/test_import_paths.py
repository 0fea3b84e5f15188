import subprocess
import sys
from importlib import import_module

import pytest

import declaim
from declaim.compat.import_paths import EXPORTS_BY_PATH
from declaim.compat.replacements import REPLACEMENT_BY_NAME


@pytest.mark.parametrize("path", EXPORTS_BY_PATH)
def test_star_import_provides_the_public_objects(path):
    namespace = {}
    exec(f"from declaim.{path} import *", namespace)
    for name in EXPORTS_BY_PATH[path].split():
        assert callable(namespace[name])
        if name in declaim.__all__:
            assert namespace[name] is getattr(declaim, name)


def test_a_path_does_not_shadow_a_public_name():
    script = """
import declaim
from declaim.predict.react import ReAct
from declaim import predict
assert declaim.predict is predict and predict.__name__ == "predict" and callable(predict)
assert declaim.evaluate.metrics.EM("The Nile", ["nile"]) and declaim.adapters.types.Tool is declaim.Tool
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_missing_names_raise_with_their_replacement():
    assert not REPLACEMENT_BY_NAME.keys() & set(declaim.__all__)
    assert not hasattr(declaim, "ColBERTv2")
    with pytest.raises(AttributeError, match="Use Embeddings"):
        declaim.ColBERTv2  # noqa: B018
    for statement in ["from declaim import InferRules", "from declaim.teleprompt import InferRules"]:
        with pytest.raises(ImportError, match="Use GEPA"):
            exec(statement)
    with pytest.raises(ImportError, match="load_examples"):
        import_module("declaim.datasets.gsm8k")
    with pytest.raises(ModuleNotFoundError):
        import_module("declaim.evaluate.unknown")


def test_every_top_level_dspy_name_exists_or_has_a_replacement(dspy_python):
    script = "import os; os.environ['LITELLM_LOCAL_MODEL_COST_MAP'] = 'True'; import dspy; print(*dir(dspy))"
    names = subprocess.run([dspy_python, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "Predict" in names
    public_names = {name for name in names if not name.startswith("_")} - {"threading"}  # an import, not an export
    assert [name for name in public_names if not hasattr(declaim, name) and name not in REPLACEMENT_BY_NAME] == []
