import runpy

import pytest
from helpers import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.slow
def test_breast_cancer():
    plain, adversarial = run("breast_cancer")["reports"].values()
    assert adversarial.clean_accuracy > 0.92 and adversarial.findings == []
    assert adversarial.robust_accuracy > plain.robust_accuracy + 0.1


@pytest.mark.slow
def test_diabetes():
    plain, adversarial = run("diabetes")["results"].values()
    assert adversarial["mae"] < adversarial["adv_mae"] < 0.9 * plain["adv_mae"]


@pytest.mark.slow
def test_digits():
    report = run("digits")["report"]
    assert report.clean_accuracy > 0.92 and report.robust_accuracy > 0.6 and report.findings == []
