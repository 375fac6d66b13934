"""Reports as text."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from keras_adv.evaluation.report import Report


def show(reports: list[Report]) -> None:
    figures = ("Examples", "Clean", "Robust", "95% interval")
    table = Table(
        *(Column(name, overflow="fold") for name in ("Model", "Attack", "Threat")),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=None,
        pad_edge=False,
    )
    for report in reports:
        table.add_row(
            Text(report.name),
            report.attack,
            str(report.threat),
            f"{len(report.robust):,}",
            f"{report.clean_accuracy:.1%}",
            f"{report.robust_accuracy:.1%}",
            "{:.1%} to {:.1%}".format(*report.interval),
        )
    console = Console()
    if not console.is_terminal:
        console.width = 200  # a log has no edge to fold at
    console.print(table)
    for report in reports:
        for finding in report.findings:
            print(f"Finding for {report.name}: {finding}")
        for finding in report.curve_findings:
            print(f"The curve for {report.name} may be too high. {finding.cause}")
        for note in report.notes:
            print(f"Note for {report.name}: {note}")
