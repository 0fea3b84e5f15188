"""`declaim finetune`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from declaim.cli.arguments import UsageError
from declaim.cli.commands.evaluate import load_metric
from declaim.cli.console import print_json, print_result, validate_output_path
from declaim.cli.loading import build_search_options, load_program, read_secret
from declaim.core.example import Example
from declaim.data.loading import load_examples
from declaim.finetuning.optimizer import BootstrapFinetune
from declaim.lm.lm import LM
from declaim.modules.module import Module
from declaim.optimizers.report import report_of
from declaim.reporting.summary import format_count
from declaim.runtime.settings import get_setting


def run_command(options: Namespace) -> int:
    """Fine-tune the program on --data, or export its training chats, and return the exit code."""
    output_path = validate_output_path(options, options.out, (".yaml", ".yml", ".json", ".jsonl"))
    output_suffix = output_path.suffix.lower()
    if output_suffix == ".json" and options.program == options.out:
        raise UsageError(f"{output_path} is the program, and saved state would overwrite it. Use a .yaml --out.")
    optimizer = _create_optimizer(options, output_path)
    program = load_program(options)
    if output_suffix in (".yaml", ".yml"):
        from declaim.program_files.program import Program

        # Convert first, so that a program that cannot be saved fails before training.
        program = Program.from_module(program)
    if output_suffix == ".jsonl":
        return _export_chats(options, optimizer, program, output_path)
    with redirect_stdout(sys.stderr):
        trainset = _load_rows(options, options.data, program)
        valset = _load_rows(options, options.val, program) if options.val else None
        tuned = optimizer.compile(program, trainset=trainset, valset=valset)
    report = report_of(tuned)
    original_models = _get_model_names(program)
    trained_models = sorted(_get_model_names(tuned) - original_models)
    if trained_models:
        tuned.save(output_path)
    if options.json:
        print_json({"out": str(output_path) if trained_models else None, "models": trained_models, **report.lineage()})
    elif trained_models:
        print_result("\n".join([*(f"Model: {model}" for model in trained_models), f"Saved in {output_path}."]))
    else:
        print_result(f"The fine-tuned model was not accepted on validation, so {output_path} was not written.")
    return 0 if trained_models else 1


def _create_optimizer(options: Namespace, output_path: Path) -> BootstrapFinetune:
    train_kwargs = {"num_train_epochs": options.epochs, "learning_rate": options.learning_rate}
    teacher_lm = _create_teacher_lm(options)
    return BootstrapFinetune(
        metric=load_metric(options.metric) if options.metric else None,
        train_kwargs={name: value for name, value in train_kwargs.items() if value is not None},
        exclude_demos=options.exclude_demos,
        teacher_settings=None if teacher_lm is None else {"lm": teacher_lm},
        output_directory=output_path.parent,
        **build_search_options(options),
    )


def _create_teacher_lm(options: Namespace) -> LM | None:
    if not options.teacher:
        if options.teacher_api_base or options.teacher_api_key_env:
            raise UsageError("--teacher-api-base and --teacher-api-key-env require --teacher MODEL.")
        return None
    api_key = read_secret(options.teacher_api_key_env) if options.teacher_api_key_env else None
    return LM(options.teacher, api_base=options.teacher_api_base, api_key=api_key)


def _export_chats(options: Namespace, optimizer: BootstrapFinetune, program: Module, output_path: Path) -> int:
    with redirect_stdout(sys.stderr):
        chat_count = optimizer.export_chats(program, output_path, trainset=_load_rows(options, options.data, program))
    if options.json:
        print_json({"out": str(output_path), "chats": chat_count})
    else:
        print_result(f"Saved {format_count(chat_count, 'chat')} in {output_path}.")
    return 0


def _load_rows(options: Namespace, path: str, program: Module) -> list[Example]:
    return load_examples(path, signature=program, encoding=options.encoding, sheet=options.sheet)


def _get_model_names(program: Module) -> set[str]:
    lms = [predictor.lm or get_setting("lm") for predictor in program.predictors()]
    return {lm.model for lm in lms if lm}
