"""Run the benchmarks one after another, and print their figures as Markdown. Each script also runs by itself.

The machine should be otherwise idle. Some scripts read the data sets that public_data.py lists.
"""

import argparse
import subprocess
import sys
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
# classifier.py and distill.py run a small embedding model, but no chat model.
COMMANDS = [
    "calls.py",
    "cloud_codecs.py",
    "cache_hit.py",
    "fault_injection.py",
    "agent_cost.py",
    "evaluate.py",
    "serving.py",
    "server_crashes.py",
    "command_line.py",
    "provider_batches.py",
    "parsing.py",
    "reply_accuracy.py",
    "review.py",
    "scaling.py",
    "prompt_quality.py",
    "optimize_simulated.py",
    "embeddings.py",
    "classifier.py",
    "classifier.py --scaling",
    "distill.py file guarantee scaling",
]
REAL_MODEL_COMMANDS = [
    "prompt_quality.py --real",
    "embeddings.py --transformers",
    "batched_decoding.py",
    "agent_tasks.py",
    "confidence.py",
    "classifier.py --real",
    "distill.py real",
    "optimize_real.py",
    "instruction_search.py",
    "finetune.py",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--real", action="store_true", help="add the benchmarks that need chat models or torch, which take hours"
    )
    failed_commands = []
    for command in COMMANDS + (REAL_MODEL_COMMANDS if parser.parse_args().real else []):
        print(f"\n## {command}\n", flush=True)
        script, *arguments = command.split()
        if subprocess.run([sys.executable, DIRECTORY / script, *arguments]).returncode:
            failed_commands.append(command)
    sys.exit(f"Failed: {', '.join(failed_commands)}" if failed_commands else 0)


if __name__ == "__main__":
    main()
