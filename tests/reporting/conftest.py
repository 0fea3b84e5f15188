import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, tmp_path):
    """Open a result's report or an HTML string, and fail if the page logs a message or requests another URL."""
    page, path, problems = browser.new_page(), tmp_path / "report.html", []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith((path.as_uri(), "blob:")) or problems.append(request.url))

    def open_page(subject, **options):
        if isinstance(subject, str):
            path.write_text(subject, "utf-8")
        else:
            subject.save_html(path, **options)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []
