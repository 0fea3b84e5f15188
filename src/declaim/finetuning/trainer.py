"""Train one model with transformers' `Trainer`, and convert the result to a GGUF file."""

import dataclasses
import hashlib
import json
import math
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from declaim.core.atomic_write import replace_atomically
from declaim.core.errors import ConfigurationError, DataError
from declaim.core.optional_dependencies import require_extra
from declaim.core.validation import require_positive
from declaim.finetuning.chats import TrainingChat
from declaim.runtime.progress import ProgressBar, open_progress_bar

with require_extra("finetune", "Fine-tuning"):
    import torch
    import transformers
    from filelock import FileLock
    from peft import LoraConfig, get_peft_model

    from declaim.finetuning.packing import TokenizedChat, count_shared_tokens, pack_batch
    from declaim.finetuning.tokenization import ChatTokenizer
    from declaim.lm.local import convert

MAX_FULL_TRAINING_PARAMETERS = 500_000_000  # a larger model is trained with LoRA
LORA_RANK = 16
BATCH_SIZE = 4
MAX_PACKED_TOKENS = 2048  # attention is quadratic in the length of a packed batch, so longer chats are not packed
CHECKPOINT_COUNT = 10
_COMPLETION_MARKER = "complete"
_DEFAULT_ARGUMENTS = {
    "num_train_epochs": 2,
    "learning_rate": 2e-4,
    "warmup_steps": 0.05,
    "save_steps": 1 / CHECKPOINT_COUNT,
    "save_total_limit": 2,  # the previous checkpoint is needed if the process is killed while it writes one
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "report_to": "none",
    "dataloader_pin_memory": False,
}
_RESERVED_ARGUMENTS = ("output_dir", "remove_unused_columns", "disable_tqdm")


class _SingleDeviceArguments(transformers.TrainingArguments):  # type: ignore[misc]
    """Use at most one GPU: `DataParallel` cannot split a packed batch."""

    @property
    def n_gpu(self) -> int:
        return min(int(super().n_gpu), 1)


def validate_train_kwargs(train_kwargs: Mapping[str, object]) -> None:
    """Raise `ConfigurationError` if `train_kwargs` has a key that is neither `use_peft` nor a training argument."""
    argument_names = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    for name in train_kwargs:
        if name in _RESERVED_ARGUMENTS or name not in {"use_peft", *argument_names}:
            raise ConfigurationError(
                f"train_kwargs does not accept {name!r}. Expected use_peft or arguments of "
                f"transformers.TrainingArguments other than {', '.join(_RESERVED_ARGUMENTS)}."
            )
    for name in ("num_train_epochs", "learning_rate"):
        if name in train_kwargs:
            require_positive(name, train_kwargs[name])


@dataclass(frozen=True)
class TrainingJob:
    """Describe the training of one model.

    Args:
        name: The name of the base model, without the `local/` prefix.
        base_directory: The directory with the base model's safetensors.
        chats: The training data.
        train_kwargs: `use_peft`, and arguments of `transformers.TrainingArguments`.
        seed: The seed of the order of the chats and of new weights.
        quantization: The quantization of the GGUF file.
        display_progress: Whether to report progress on stderr.
    """

    name: str
    base_directory: Path
    chats: Sequence[TrainingChat]
    train_kwargs: Mapping[str, Any]
    seed: int
    quantization: str
    display_progress: bool

    def get_or_train_model(self, output_directory: Path) -> Path:
        """Return the job's GGUF file in `output_directory`. Training resumes from the latest checkpoint there."""
        output_path = output_directory / self._compute_filename()
        checkpoint_directory = output_path.with_suffix(".checkpoints")
        output_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(output_directory / f".{output_path.stem}.lock"):
            if not output_path.exists():
                with _disable_transformers_progress_bars():
                    self._save_trained_model(checkpoint_directory, checkpoint_directory / "final")
                with replace_atomically(output_path) as temporary_path:
                    convert.convert_to_gguf(
                        output_path.stem, checkpoint_directory / "final", temporary_path, self.quantization
                    )
                shutil.rmtree(checkpoint_directory)
        return output_path

    def _compute_filename(self) -> str:
        """Return a name that identifies the job, since loaded models and cached replies are keyed by file name."""
        filenames = [*convert.REQUIRED_FILES, *convert.list_weight_files(self.base_directory)]
        file_stats = [(self.base_directory / filename).stat() for filename in filenames]
        identity = [
            str(self.base_directory),
            [(stat.st_size, stat.st_mtime_ns) for stat in file_stats],
            self.chats,
            {**_DEFAULT_ARGUMENTS, **self.train_kwargs},
            self.seed,
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=repr).encode()).hexdigest()[:12]
        label = re.sub(r"[^\w.-]+", "-", Path(self.name.removesuffix(f":{self.quantization}")).name)
        return f"{label}-{digest}-{self.quantization}.gguf"

    def _save_trained_model(self, checkpoint_directory: Path, model_directory: Path) -> None:
        tokenizer = ChatTokenizer(self.base_directory)
        chats = [tokenizer.tokenize_chat(chat) for chat in self.chats]
        config = transformers.AutoConfig.from_pretrained(self.base_directory)
        max_length = max(len(chat.prompt_ids) + len(chat.reply_ids) for chat in chats)
        if max_length > config.max_position_embeddings:
            raise DataError(
                f"A training chat has {max_length:,} tokens, but the context size of {self.name} is "
                f"{config.max_position_embeddings:,}. Shorten or remove the longest rows."
            )
        with torch.device("meta"):
            parameter_count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        use_peft = self.train_kwargs.get("use_peft", parameter_count > MAX_FULL_TRAINING_PARAMETERS)
        arguments = self._build_arguments(checkpoint_directory, chats, max_length, use_peft=use_peft)
        transformers.set_seed(arguments.seed)
        model = self._load_model(use_peft=use_peft, use_bfloat16=arguments.bf16)
        with ExitStack() as stack:
            callbacks = [_CheckpointCallback(), _ProgressCallback(self, stack)]
            trainer = transformers.Trainer(
                model, arguments, data_collator=pack_batch, train_dataset=chats, callbacks=callbacks
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train(resume_from_checkpoint=_find_latest_checkpoint(checkpoint_directory))
        if use_peft:
            model = model.merge_and_unload()
        model.save_pretrained(model_directory)
        for filename in (*convert.REQUIRED_FILES, convert.TEMPLATE_FILE):
            if (self.base_directory / filename).exists():
                shutil.copyfile(self.base_directory / filename, model_directory / filename)

    def _build_arguments(
        self, checkpoint_directory: Path, chats: Sequence[TokenizedChat], max_length: int, *, use_peft: bool
    ) -> transformers.TrainingArguments:
        overrides = {name: value for name, value in self.train_kwargs.items() if name != "use_peft"}
        uses_cuda = torch.cuda.is_available() and not overrides.get("use_cpu")
        arguments = {
            **_DEFAULT_ARGUMENTS,
            "seed": self.seed,
            "bf16": uses_cuda and torch.cuda.is_bf16_supported(including_emulation=False),
            "activation_checkpointing": use_peft or max_length > MAX_PACKED_TOKENS,
            "per_device_train_batch_size": BATCH_SIZE,
        }
        is_too_long_to_pack = BATCH_SIZE * (max_length - count_shared_tokens(chats)) > MAX_PACKED_TOKENS
        if is_too_long_to_pack and "per_device_train_batch_size" not in overrides:
            arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH_SIZE}
        try:
            return _SingleDeviceArguments(
                str(checkpoint_directory), remove_unused_columns=False, disable_tqdm=True, **(arguments | overrides)
            )
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"train_kwargs is invalid: {error}") from error

    def _load_model(self, *, use_peft: bool, use_bfloat16: bool) -> torch.nn.Module:
        # Trainable weights stay in float32, because bfloat16 rounds small updates to zero.
        dtype = torch.bfloat16 if use_peft and use_bfloat16 else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.base_directory, dtype=dtype, attn_implementation="sdpa", use_safetensors=True
        )
        if use_peft:
            lora = LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
            return get_peft_model(model, lora)
        model.get_input_embeddings().requires_grad_(False)  # a fifth of the smallest model's weights
        return model


@contextmanager
def _disable_transformers_progress_bars() -> Iterator[None]:
    logging = transformers.utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _find_latest_checkpoint(checkpoint_directory: Path) -> str | None:
    checkpoints = [marker.parent for marker in checkpoint_directory.glob(f"checkpoint-*/{_COMPLETION_MARKER}")]
    if not checkpoints:
        return None
    return str(max(checkpoints, key=lambda path: int(path.name.removeprefix("checkpoint-"))))


class _CheckpointCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Mark each checkpoint after its last file is written, so that a partial one is never loaded."""

    def on_save(
        self, args: transformers.TrainingArguments, state: transformers.TrainerState, control: object, **_: object
    ) -> None:
        Path(args.output_dir, f"checkpoint-{state.global_step}", _COMPLETION_MARKER).touch()


class _ProgressCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Report the steps and the loss: as a bar in a terminal, and otherwise as one line for each checkpoint."""

    def __init__(self, job: TrainingJob, stack: ExitStack) -> None:
        self._job = job
        self._stack = stack
        self._bar: ProgressBar
        self._loss = math.nan

    def on_train_begin(
        self, args: transformers.TrainingArguments, state: transformers.TrainerState, control: object, **_: object
    ) -> None:
        job = self._job
        resumption = f", resuming after step {state.global_step:,}" if state.global_step else ""
        self._print_line(
            f"Training {job.name} on {len(job.chats):,} chats: {state.max_steps:,} steps on {args.device}{resumption}."
        )
        self._bar = self._stack.enter_context(open_progress_bar(state.max_steps, "Training", job.display_progress))
        self._bar.update(state.global_step)

    def on_step_end(self, *_: object, **__: object) -> None:
        self._bar.update()

    def on_log(self, *_: object, logs: Mapping[str, float], **__: object) -> None:
        if "loss" not in logs:
            return
        self._loss = logs["loss"]
        if not math.isfinite(self._loss):
            raise ConfigurationError(f"Training diverged: the loss is {self._loss}. Lower learning_rate.")
        self._bar.set_postfix_str(f"loss {self._loss:.4f}", refresh=False)

    def on_save(self, args: object, state: transformers.TrainerState, control: object, **_: object) -> None:
        if not sys.stderr.isatty():
            self._print_line(f"Step {state.global_step:,} of {state.max_steps:,}: loss {self._loss:.4f}")

    def _print_line(self, text: str) -> None:
        if self._job.display_progress:
            print(text, file=sys.stderr, flush=True)
