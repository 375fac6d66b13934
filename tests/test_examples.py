import runpy

from helpers import ROOT


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_breast_cancer():
    plain, adversarial = run("breast_cancer")["reports"].values()
    assert adversarial.clean_accuracy > 0.92 and adversarial.findings == []
    assert adversarial.robust_accuracy > plain.robust_accuracy + 0.1


def test_diabetes():
    plain, adversarial = run("diabetes")["results"].values()
    assert adversarial["mae"] < adversarial["adv_mae"] < 0.9 * plain["adv_mae"]


def test_digits():
    report = run("digits")["report"]
    assert report.clean_accuracy > 0.92 and report.robust_accuracy > 0.6 and report.findings == []
