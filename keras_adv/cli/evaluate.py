"""Measure the robustness of run folders or saved classifiers."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from keras_adv import files
from keras_adv.cli import memory, tables
from keras_adv.evaluation.report import Report, versions
from keras_adv.runs import assessment, folders, gate, model_files


def run(args: argparse.Namespace) -> int:
    # All that can be wrong is found before the long work starts.
    _check_outputs([path for path in (args.json, args.html) if path])
    candidates = [
        assessment.Candidate.open(
            path, args.data, args.epsilon, args.norm, args.input_range, args.limit
        )
        for path in args.models
    ]
    options = {"steps": args.steps, "restarts": args.restarts}
    attacks = [
        assessment.attack_named(args.attack, each.epsilon, each.norm, args.seed, **options)
        for each in candidates
    ]
    memory.keep_scratch_memory()
    reports = [_assess(each, attack, args) for each, attack in zip(candidates, attacks)]
    home = candidates[0].folder if len(candidates) == 1 else None
    json_path = args.json or files.free_path((home or Path()) / "evaluation.json")
    try:
        _write(reports, json_path, args.html)
    finally:  # the figures are not lost with a file that cannot be written
        tables.show(reports)
    for path in filter(None, (json_path, args.html)):
        print(f"Wrote {path}")
    return 0 if args.fail_under is None else _gate(reports, args.fail_under)


def _check_outputs(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"Cannot write {path}: expected a file in a folder that exists.")
        if path.suffix in (*model_files.SUFFIXES, ".npz") or path.name == folders.RUN:
            raise ValueError(f"Will not write a report over {path}.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"--json and --html need a file each. Received: {paths[0]} for both")


def _assess(candidate: assessment.Candidate, attack: Any, args: argparse.Namespace) -> Report:
    model, test = candidate.model, candidate.test
    report = assessment.assess(
        model, test, attack, candidate.name, candidate.class_names, args.batch_size
    )
    if candidate.is_unfinished:
        report.findings.append(gate.UNFINISHED_RUN)
    if args.fail_under is not None:
        report.findings.extend(gate.findings_against(attack, candidate.epsilon, candidate.norm))
    if args.html:
        report = assessment.with_curve(report, model, test, attack, args.batch_size)
    return report


def _write(reports: list[Report], json_path: Path, html_path: Path | None) -> None:
    results = [report.to_dict() for report in reports]
    files.write_text(json_path, json.dumps(results if results[1:] else results[0], indent=2) + "\n")
    if html_path:
        from keras_adv.evaluation import page  # Matplotlib is slow to load

        note = (
            "The table's two figures are points of the curve. The others are estimates from up to "
            f"{assessment.CURVE_EXAMPLES} images on each side of epsilon."
        )
        files.write_text(html_path, page.render(reports, versions(), note))


def _gate(reports: list[Report], least: float) -> int:
    failed = [each for each in reports if each.findings or each.robust_accuracy < least]
    for report in failed:
        why = (
            f"is under {least:.1%}"
            if report.robust_accuracy < least
            else "has a finding against it"
        )
        print(f"failed: {report.name}: {report.robust_accuracy:.1%} robust {why}.", file=sys.stderr)
    return int(bool(failed))
