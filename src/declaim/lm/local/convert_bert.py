"""Convert a sentence-transformers BERT model, such as all-MiniLM-L6-v2, to an 8-bit GGUF file, without torch."""

import json
from collections.abc import Callable
from pathlib import Path

from declaim.core.atomic_write import replace_atomically
from declaim.core.errors import LMUnsupportedModelError
from declaim.core.messages import JsonObject
from declaim.core.optional_dependencies import require_extra
from declaim.lm.local.safetensors_reader import list_tensors

with require_extra("local", "The embedded model"):
    import gguf

_POOLING_TYPES = {"pooling_mode_mean_tokens": gguf.PoolingType.MEAN, "pooling_mode_cls_token": gguf.PoolingType.CLS}
_SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
_WORD_START = "\u2581"


def convert_bert_model(name: str, fetch_file: Callable[[str], Path], output_path: Path) -> None:
    """Write a model as a Q8_0 GGUF file, or reject one that would be converted incorrectly.

    Args:
        name: The model name, for error messages.
        fetch_file: Returns the local path of one of the model's files.
        output_path: The file to write.
    """
    try:
        config = json.loads(fetch_file("config.json").read_bytes())
        _validate_architecture(config, fetch_file)
        with replace_atomically(output_path) as temporary_path:
            writer = gguf.GGUFWriter(temporary_path, "bert")
            try:
                writer.add_pooling_type(_read_pooling_type(fetch_file("1_Pooling/config.json")))
                _add_hyperparameters(writer, config)
                _add_tokenizer(writer, fetch_file("vocab.txt"))
                _add_tensors(writer, config, fetch_file("model.safetensors"))
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
    except (FileNotFoundError, KeyError, TypeError, ValueError, gguf.QuantError) as error:
        raise LMUnsupportedModelError(
            f"Cannot convert {name} to an embedding model ({error!r}). Only uncased sentence-transformers BERT models "
            'are converted. For other models, use a GGUF build: Embedder("local/OWNER/REPO-GGUF:Q8_0").'
        ) from error


def _validate_architecture(config: JsonObject, fetch_file: Callable[[str], Path]) -> None:
    for setting, expected in (("model_type", "bert"), ("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
        if config.get(setting, expected) != expected:
            raise ValueError(f"{setting} is {config[setting]!r}, expected {expected!r}")
    tokenizer_config = json.loads(fetch_file("tokenizer_config.json").read_bytes())
    if not tokenizer_config.get("do_lower_case") or tokenizer_config.get("strip_accents") is False:
        raise ValueError("the tokenizer preserves case or accents")
    for module in json.loads(fetch_file("modules.json").read_bytes()):
        if module["type"].rpartition(".")[2] not in _SUPPORTED_MODULES:
            raise ValueError(f"the module {module['type']} is not supported")


def _read_pooling_type(path: Path) -> gguf.PoolingType:
    config = json.loads(path.read_bytes())
    modes = [key for key, is_enabled in config.items() if key.startswith("pooling_mode") and is_enabled]
    if len(modes) != 1 or modes[0] not in _POOLING_TYPES:
        raise ValueError(f"the pooling modes are {modes}, expected mean or CLS pooling")
    return _POOLING_TYPES[modes[0]]


def _add_hyperparameters(writer: gguf.GGUFWriter, config: JsonObject) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])


def _add_tokenizer(writer: gguf.GGUFWriter, vocabulary_path: Path) -> None:
    tokens = vocabulary_path.read_text("utf-8").removesuffix("\n").split("\n")
    writer.add_tokenizer_model("bert")
    # WordPiece marks the continuation of a word, and llama.cpp marks its start. No token has the control type, so
    # "[SEP]" in a text is tokenized as ordinary characters.
    writer.add_token_list([_convert_token(token) for token in tokens])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens))
    writer.add_pad_token_id(tokens.index("[PAD]"))
    writer.add_unk_token_id(tokens.index("[UNK]"))
    writer.add_bos_token_id(tokens.index("[CLS]"))
    writer.add_sep_token_id(tokens.index("[SEP]"))
    writer.add_mask_token_id(tokens.index("[MASK]"))


def _convert_token(token: str) -> str:
    if token.startswith("##"):
        return token.removeprefix("##")
    return _WORD_START + token


def _add_tensors(writer: gguf.GGUFWriter, config: JsonObject, weights_path: Path) -> None:
    tensor_name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for stored_tensor in list_tensors(weights_path):
        key = stored_tensor.key
        if key.startswith(("pooler.", "embeddings.position_ids")):
            continue
        tensor = stored_tensor.read_rows()
        gguf_name = tensor_name_map.get_name(key, try_suffixes=(".weight", ".bias"))
        if gguf_name is None:
            raise ValueError(f"the tensor {key} is unknown")
        is_quantized = tensor.ndim == 2 and key.startswith("encoder.")
        tensor_type = gguf.GGMLQuantizationType.Q8_0 if is_quantized else gguf.GGMLQuantizationType.F32
        writer.add_tensor(gguf_name, gguf.quants.quantize(tensor, tensor_type), raw_dtype=tensor_type)
