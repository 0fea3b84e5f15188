"""The sections of an HTML report that relate confidence to accuracy."""

from math import ceil, floor

from declaim.core.calibration import Calibration
from declaim.reporting.html_sections import HtmlSection, build_plot_section, build_table_section

MAX_PLOT_POINTS = 100


def build_calibration_sections(calibration: Calibration) -> list[HtmlSection]:
    """Build the plot of accuracy against coverage, and the table of accuracy by confidence."""
    stride = ceil(len(calibration.curve) / MAX_PLOT_POINTS)
    # Sampling from the end keeps the point of full coverage. A threshold is rounded down, so that it admits its row.
    points = [
        (100 * point.coverage, 100 * point.accuracy, f"min_confidence={floor(point.min_confidence * 1e4) / 1e4}")
        for point in calibration.curve[::-stride]
    ]
    rows = [(f"{group.mean_confidence:.1%}", f"{group.accuracy:.1%}", group.row_count) for group in calibration.bins]
    return [
        build_plot_section(
            "Accuracy against coverage",
            points,
            x_label="rows answered, most confident first (%)",
            y_label="accuracy (%)",
            running_maximum=False,
        ),
        build_table_section("Calibration", ("Mean confidence", "Accuracy", "Rows"), rows),
    ]
