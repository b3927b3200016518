"""A user's metric, from the command line."""

from pathlib import Path

from robustlit.reporting import read_report

CODE = """
from pathlib import Path
from robustlit.metrics import Share

Path("imported").touch()

class Recall(Share):
    higher_is_better = True

    def __init__(self, of: int):
        super().__init__()
        self.of = of

    def update(self, label, correct):
        self.count(correct[label == self.of])
"""


def test_it_is_followed_and_claimed_and_never_imported_from_a_checkpoint(bars, run):
    Path("mine.py").write_text(CODE)
    metric, claim = 'metrics=[{name: "mine.py:Recall", of: 2}]', "claims=[{metric: recall, value: 0}]"
    assert run("train", bars.recipe, "method=standard", "threat=null", metric, claim, "out=run").status == 0
    report = read_report("run")
    assert report.metrics["clean/recall"] == report.sets["clean"].class_accuracy["2"]
    assert [verdict.status for verdict in report.claims] == ["proved"]
    assert report.history and all("clean/recall" in snapshot.metrics for snapshot in report.history)

    for of, status in ((2, "proved"), (1, "untested")):
        assert run("evaluate", "run/checkpoints/best.ckpt", metric.replace("2", str(of)), f"out=of{of}").status == 0
        assert [verdict.status for verdict in read_report(f"of{of}").claims] == [status]

    Path("imported").unlink()
    Path("mine.py").write_text(CODE + "\nedited = True\n")
    done = run("evaluate", "run/checkpoints/best.ckpt", "out=plain")
    assert done.status == 0 and "did not measure clean/recall" in " ".join(done.out.split())
    assert run("compare", "run", "plain").status == 0
    assert not Path("imported").exists()
    assert "did you mean 'of'" in run("evaluate", "run", metric.replace("of:", "off:")).error
