"""The memory of .xlsx output, and the response times of a report page, at two sizes: python benchmarks/review.py

Prints Markdown. The program is a plain function, so no model is involved. It needs Chromium on PATH.
"""

import csv
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import declaim

ROW_COUNTS = (5_000, 50_000)
PROGRAM_SOURCE = "def route(message):\n    return {'team': 'tech'}\n"
# Each script returns the milliseconds that one interaction takes, including layout.
TIMER = "() => {{ const start = performance.now(); {}; document.body.offsetHeight; return performance.now() - start; }}"
SET_VALUE = "const node = document.querySelector('[aria-label=\"{}\"]'); node.value = '{}'; node.on{}()"
INTERACTIONS = {
    "sort": SET_VALUE.format("Order", "Lowest score", "change"),
    "group by a column": SET_VALUE.format("Group by", "message", "change"),
    "search": SET_VALUE.format("Search rows", "order 4", "input"),
    "label a row": "for (const key of 'ja') document.activeElement.dispatchEvent("
    "new KeyboardEvent('keydown', {key, bubbles: true}))",
}


def write_rows(directory: Path, row_count: int) -> None:
    with (directory / "in.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "message", "team"])
        writer.writerows([f"{n:07}", f"Where is order {n}?", "tech" if n % 3 else "billing"] for n in range(row_count))


def measure_xlsx_memory(directory: Path, row_count: int) -> str:
    """Return the largest peak memory of any child process so far, so call this in order of increasing size."""
    write_rows(directory, row_count)
    (directory / "app.py").write_text(PROGRAM_SOURCE)
    arguments = ["run", "app:route", "--data", "in.csv", "--out", f"{row_count}.xlsx", "--quiet"]
    subprocess.run([sys.executable, "-m", "declaim", *arguments], cwd=directory, check=True)
    return f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024:.0f} MB"


def measure_results(directory: Path, row_count: int, page: Page) -> dict[str, str]:
    write_rows(directory, row_count)
    rows = declaim.load_examples(directory / "in.csv")
    result = declaim.Evaluate(devset=rows, metric=declaim.field_match(), num_threads=1)(
        lambda message: {"team": "tech"}
    )
    html_path = directory / "report.html"
    result.save_html(html_path)
    figures = {"page size": f"{html_path.stat().st_size / 1e6:.1f} MB"}
    page.goto(html_path.as_uri())
    figures["page: open"] = f"{page.evaluate('performance.now()'):.0f} ms"
    for name, script in INTERACTIONS.items():
        figures[f"page: {name}"] = f"{page.evaluate(TIMER.format(script)):.0f} ms"
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        columns = [{"run to .xlsx, peak memory": measure_xlsx_memory(directory, count)} for count in ROW_COUNTS]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            for figures, row_count in zip(columns, ROW_COUNTS, strict=True):
                figures.update(measure_results(directory, row_count, page))
    print("| | " + " | ".join(f"{count:,} rows" for count in ROW_COUNTS) + " |")
    print("|---" * (len(ROW_COUNTS) + 1) + "|")
    for name in columns[0]:
        print(f"| {name} | " + " | ".join(figures[name] for figures in columns) + " |")


if __name__ == "__main__":
    main()
