"""The pytest plugin. pytest loads it in every project that has declaim installed, so its imports are lazy."""

import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from declaim.tracing.trace import Trace


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("declaim").addoption(
        "--lm-record",
        action="store_true",
        help="call real models in tests that use lm_recording, and replace their recordings",
    )


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: Any) -> Generator[None, Any]:
    report = (yield).get_result()
    if report.when == "call":  # subtests report more than once
        item.declaim_passed = report.passed and getattr(item, "declaim_passed", True)


@pytest.fixture
def lm_recording(request: pytest.FixtureRequest) -> Iterator[Trace]:
    """Record this test's model and tool calls the first time that it passes, and replay them from then on.

    Yields the trace of the test's calls. Pass --lm-record to record again. With CI set, a missing recording fails.
    """
    from declaim.testing.recording import get_recording_path, reject_unscoped_calls
    from declaim.tracing.capture import capture
    from declaim.tracing.replay import replay

    test = request.node
    vars(test).pop("declaim_passed", None)  # left by an earlier attempt of a rerun test
    path = get_recording_path(test.path, test.nodeid.partition("::")[2])
    force_record = request.config.getoption("--lm-record")
    if path.exists() and not force_record:
        with replay(path) as replayed, capture(include_untraced=True) as trace, reject_unscoped_calls():
            replayed.mismatch_hint = f"If the change is intended, run pytest --lm-record to replace {path}."
            yield trace
        if replayed.errors and getattr(test, "declaim_passed", False):
            pytest.fail(f"The test passed only because a ReplayError was caught:\n{replayed.errors[0]}", pytrace=False)
        return
    if not force_record and os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(
            f"There is no recording at {path}, and with CI set no model is called. "
            "Run this test once locally and commit that file.",
            pytrace=False,
        )
    with capture(include_untraced=True) as trace, reject_unscoped_calls():
        yield trace
    if getattr(test, "declaim_passed", False):
        trace.save(path)
