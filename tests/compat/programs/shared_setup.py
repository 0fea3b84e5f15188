"""The setup that all programs share. Each takes the URL of the stub as its argument."""

import json
import sys
from pathlib import Path


def configure_lm(library):
    lm = library.LM("openai/stub", api_base=sys.argv[1], api_key="dummy", model_type="chat", cache=False)
    library.configure(lm=lm)
    if library.__name__ == "dspy":  # its default interpreter needs Deno; the stub's one script needs no sandbox
        library.configure(interpreter_factory=library.LocalInterpreter)
    return lm


def create_student_lm(library):
    """Return the model in `./student`. DSPy's local provider needs a GPU server, so its training is simulated."""
    if library.__name__ != "dspy":
        return library.LM(f"local/{Path('student').absolute()}", max_tokens=30)

    class StubProvider(library.Provider):
        def finetune(self, job, model, train_data, **options):
            assert train_data
            return f"{model}-tuned"

    provider = StubProvider()
    provider.finetunable = True
    return library.settings.lm.copy(provider=provider)


def write_result(**values):
    Path("result.json").write_text(json.dumps(values))
