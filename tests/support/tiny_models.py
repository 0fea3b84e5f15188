"""Small models with random weights and the real tokenizers, saved by the installed transformers."""

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


def import_transformers():
    """Return transformers, or skip the test."""
    pytest.importorskip("peft", reason="needs the finetune extra")
    import transformers

    return transformers


def save_tiny_model(repo, model_directory, **save_options):
    """Save a four-layer model with the architecture and the tokenizer of `repo`."""
    transformers = import_transformers()
    settings = transformers.AutoConfig.from_pretrained(repo).to_dict()
    for name in ("head_dim", "layer_types", "no_rope_layers"):  # derived from the other settings
        settings.pop(name, None)
    settings |= {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    model.save_pretrained(model_directory, **save_options)
    transformers.AutoTokenizer.from_pretrained(repo).save_pretrained(model_directory)
    return model_directory
