"""Convert SmolLM2 and SmolLM3 safetensors to a GGUF file, without torch, and one tensor at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from declaim.core.errors import LMUnsupportedModelError
from declaim.core.messages import JsonObject
from declaim.core.optional_dependencies import require_extra
from declaim.lm.local.safetensors_reader import StoredTensor, list_tensors

with require_extra("local", "The embedded model"):
    import gguf
    import numpy as np
    from numpy.typing import NDArray

QUANTIZATIONS = ("Q8_0", "Q4_0")
REQUIRED_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
TEMPLATE_FILE = "chat_template.jinja"
WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "smollm3": gguf.MODEL_ARCH.SMOLLM3}
_LLAMA3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each sequence of splitting rules in tokenizer.json.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("Digits", "ByteLevel"): "smollm",
    ("ByteLevel",): "gpt-2",  # transformers 5 loads and saves SmolLM2's tokenizer without the digit splitter
    (_LLAMA3_SPLIT_PATTERN,): "smaug-bpe",
    (_LLAMA3_SPLIT_PATTERN, "ignore_merges"): "llama-bpe",
}
_SMOLLM3_NO_ROPE_INTERVAL = 4  # a constant in llama.cpp
_ROWS_PER_CHUNK = 2048


def _read_json(model_directory: Path, filename: str) -> JsonObject:
    content: JsonObject = json.loads((model_directory / filename).read_bytes())
    return content


def make_conversion_error(name: str, reason: str) -> LMUnsupportedModelError:
    """Return the error for a model that cannot be converted.

    Args:
        name: The model name.
        reason: The cause, as a clause that starts in lower case.
    """
    return LMUnsupportedModelError(
        f"Cannot convert {name}: {reason}. Only SmolLM2 instruct models, SmolLM3 and their fine-tunes are converted "
        'from safetensors. For other models, use a GGUF build: LM("local/OWNER/REPO-GGUF:Q4_K_M") or '
        'LM("local/FILE.gguf").'
    )


@contextmanager
def _translate_file_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise make_conversion_error(name, f"its files are incomplete or malformed ({cause})") from error


def fetch_model_files(name: str, fetch_file: Callable[[str], Path]) -> Path:
    """Fetch the files of a model, and return their directory. An unsupported model is rejected before its weights.

    Args:
        name: The model name, for error messages.
        fetch_file: Returns the local path of one of the model's files, or raises `FileNotFoundError`.
    """
    with _translate_file_errors(name):
        paths = [fetch_file(filename) for filename in REQUIRED_FILES]
        model_directory = paths[0].parent
        for filename in (TEMPLATE_FILE, SHARD_INDEX_FILE):
            with suppress(FileNotFoundError):
                fetch_file(filename)
        _validate_config(name, _read_json(model_directory, "config.json"))
        _get_pre_tokenizer_name(name, _read_json(model_directory, "tokenizer.json"))
        _read_chat_template(name, model_directory)
        for filename in list_weight_files(model_directory):
            fetch_file(filename)
    return model_directory


def list_weight_files(model_directory: Path) -> list[str]:
    """Return the names of the safetensors files of the model in `model_directory`."""
    if (model_directory / WEIGHTS_FILE).exists() or not (model_directory / SHARD_INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    return sorted(set(_read_json(model_directory, SHARD_INDEX_FILE)["weight_map"].values()))


def read_eos_token_id(model_directory: Path) -> int:
    """Return the ID of the token that ends a reply of the model in `model_directory`."""
    token_ids = _read_json(model_directory, "config.json")["eos_token_id"]
    return int(token_ids[0] if isinstance(token_ids, list) else token_ids)


def _validate_config(name: str, config: JsonObject) -> None:
    if config.get("model_type") not in _ARCHITECTURES:
        raise make_conversion_error(name, f"its architecture is {config.get('model_type')!r}")
    for setting in (
        "rope_scaling",
        "rope_interleaved",
        "attention_bias",
        "mlp_bias",
        "use_sliding_window",
        "quantization_config",
    ):
        if config.get(setting):
            raise make_conversion_error(name, f"it uses {setting}")
    if config.get("rope_parameters", {}).get("rope_type", "default") != "default":
        raise make_conversion_error(name, "it uses rope_scaling")
    if config.get("hidden_act", "silu") != "silu":
        raise make_conversion_error(name, f"its hidden_act is {config['hidden_act']!r}")
    if config["model_type"] == "smollm3":
        layer_numbers = range(1, config["num_hidden_layers"] + 1)
        expected = [int(number % _SMOLLM3_NO_ROPE_INTERVAL != 0) for number in layer_numbers]
        if config.get("no_rope_layers") != expected:
            raise make_conversion_error(name, "its no_rope_layers differ from those of SmolLM3")


def _get_pre_tokenizer_name(name: str, tokenizer: JsonObject) -> str:
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {"type": None}
    rules = []
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step["type"] == "Split":
            rules.append(step["pattern"].get("Regex"))
        elif step.get("add_prefix_space"):
            rules.append("add_prefix_space")
        elif step.get("use_regex", True):  # without its regular expression, ByteLevel does not split
            rules.append(step["type"])
    if tokenizer["model"].get("ignore_merges"):  # a word in the vocabulary is always one token
        rules.append("ignore_merges")
    if tuple(rules) not in _PRE_TOKENIZERS or tokenizer.get("normalizer"):
        raise make_conversion_error(name, "its tokenizer is not SmolLM2's or SmolLM3's")
    return _PRE_TOKENIZERS[tuple(rules)]


def _read_chat_template(name: str, model_directory: Path) -> str:
    if (model_directory / TEMPLATE_FILE).is_file():
        return (model_directory / TEMPLATE_FILE).read_text("utf-8")
    template = _read_json(model_directory, "tokenizer_config.json").get("chat_template")
    if not isinstance(template, str):
        raise make_conversion_error(name, f"it has no chat template in {TEMPLATE_FILE} or tokenizer_config.json")
    return template


def convert_to_gguf(name: str, model_directory: Path, output_path: Path, quantization: str = "Q8_0") -> None:
    """Write a model as a GGUF file.

    Args:
        name: The model name to store in the file.
        model_directory: A directory with the files that `fetch_model_files` fetches.
        output_path: The file to write.
        quantization: One of `QUANTIZATIONS`.
    """
    with _translate_file_errors(name):
        config = _read_json(model_directory, "config.json")
        with closing(gguf.GGUFWriter(output_path, config["model_type"])) as writer:
            writer.add_name(name)
            writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization}"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            _add_hyperparameters(writer, config)
            _add_tokenizer(writer, name, model_directory, config)
            _write_tensors(writer, name, model_directory, config, quantization)


def _add_hyperparameters(writer: gguf.GGUFWriter, config: JsonObject) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, name: str, model_directory: Path, config: JsonObject) -> None:
    tokenizer = _read_json(model_directory, "tokenizer.json")
    # The embedding matrix can have more rows than the tokenizer has tokens.
    tokens = [f"[PAD{token_id}]" for token_id in range(config["vocab_size"])]
    token_types = [gguf.TokenType.UNUSED] * len(tokens)
    for token, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id] = token
        token_types[token_id] = gguf.TokenType.NORMAL
    for token in tokenizer["added_tokens"]:
        tokens[token["id"]] = token["content"]
        token_types[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_get_pre_tokenizer_name(name, tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    if config.get("bos_token_id") is not None:
        writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(read_eos_token_id(model_directory))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_chat_template(name, model_directory))


def _write_tensors(
    writer: gguf.GGUFWriter, name: str, model_directory: Path, config: JsonObject, quantization: str
) -> None:
    """Write the header, which lists every tensor, and then the tensors' data."""
    filenames = list_weight_files(model_directory)
    tensors = [tensor for filename in filenames for tensor in list_tensors(model_directory / filename)]
    tensor_types = [_select_tensor_type(tensor, quantization) for tensor in tensors]
    name_map = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for tensor, tensor_type in zip(tensors, tensor_types, strict=True):
        gguf_name = name_map.get_name(tensor.key, try_suffixes=(".weight",))
        if gguf_name is None:
            raise make_conversion_error(name, f"it has the unknown tensor {tensor.key}")
        byte_count = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type)))
        writer.add_tensor_info(gguf_name, tensor.shape, np.dtype(np.float32), byte_count, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, tensor_type in zip(tensors, tensor_types, strict=True):
        chunks = [gguf.quants.quantize(chunk, tensor_type) for chunk in _read_chunks(tensor, config)]
        writer.write_tensor_data(np.concatenate(chunks))


def _select_tensor_type(tensor: StoredTensor, quantization: str) -> gguf.GGMLQuantizationType:
    if len(tensor.shape) == 1:
        return gguf.GGMLQuantizationType.F32
    if tensor.key.split(".")[-2] in ("embed_tokens", "lm_head"):  # their rounding errors go directly into the logits
        return gguf.GGMLQuantizationType.Q8_0
    return gguf.GGMLQuantizationType[quantization]


def _read_chunks(tensor: StoredTensor, config: JsonObject) -> Iterator[NDArray[np.float32]]:
    """Yield the rows of `tensor` in llama.cpp's order, in chunks."""
    rotary_head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    if head_count := rotary_head_counts.get(tensor.key.split(".")[-2]):
        # Transformers pairs rotary dimensions that are half a head apart; llama.cpp pairs adjacent ones.
        yield tensor.read_rows().reshape(head_count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        return
    for start in range(0, tensor.shape[0], _ROWS_PER_CHUNK):
        yield tensor.read_rows(start, start + _ROWS_PER_CHUNK)
