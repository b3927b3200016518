"""Users' own metrics, against counts made here."""

import csv

import pytest
import torch
from scipy.stats import binomtest
from torch import nn
from torchmetrics import MeanMetric, Metric, SumMetric
from torchmetrics.classification import MulticlassAccuracy

from robustlit.errors import InputError
from robustlit.metrics import Share
from robustlit.plugins import import_function

THREAT = {"eps": 0.08}
LIBRARY = "torchmetrics.classification:Multiclass"


class SureMistakes(Share):
    title, higher_is_better = "Sure <mistakes>", False

    def __init__(self, above: float = 0.5):
        super().__init__()
        self.above = above

    def update(self, correct, confidence):
        self.count(~correct & (confidence > self.above))


class Survival(Share):
    higher_is_better = True

    def update(self, label, attacked_prediction):
        self.count(attacked_prediction == label)


class MeanRadius(MeanMetric):
    def update(self, radius, correct):
        super().update(radius * correct)


def macro_f1(predictions, labels):
    pairs = [(predictions == own, labels == own) for own in range(4)]
    return sum(2 * int((said & true).sum()) / int(said.sum() + true.sum()) for said, true in pairs) / 4


def test_a_library_metric_works_by_name_on_every_set(linear):
    darker = linear.images * 0.5
    metrics = [f"{LIBRARY}F1Score", {"name": "torchmetrics:F1Score", "task": "multiclass", "key": "micro"}]
    report = linear.evaluate(metrics=metrics, shifts={"dark": (darker, linear.labels)})
    for name, images in (("clean", None), ("dark", darker)):
        expected = pytest.approx(macro_f1(linear.predict(images), linear.labels))
        assert report.metrics[f"{name}/multiclass_f1_score"] == (expected, 101, None)
        assert report.metrics[f"{name}/micro"].value == pytest.approx(report.metrics[f"{name}/accuracy"].value)
    assert report.measures["micro"].higher_is_better


def test_a_share_gets_its_interval_and_the_instance_is_left_alone(linear):
    metric = SureMistakes(0.4)
    metric.update(torch.zeros(5, dtype=torch.bool), torch.ones(5))
    sure = linear.network(linear.images).softmax(dim=1).amax(dim=1) > 0.4
    count = int((sure & (linear.predict() != linear.labels)).sum())
    value, n, interval = linear.evaluate(metrics=[metric]).metrics["clean/sure_mistakes"]
    assert 0 < count == round(value * n)
    assert interval == pytest.approx(tuple(binomtest(count, 101).proportion_ci()))
    assert metric.compute() == 1


def test_proofs_and_attacks_are_columns_and_the_corrupted_sets_are_averaged(linear):
    linear.network.insert(0, nn.AdaptiveAvgPool2d(8))
    linear.images = nn.functional.interpolate(linear.images, size=32)
    corruptions = {"source": "generated", "family": "mnist_c", "sample": 8}
    options = {"threat": {"eps": 0.02}, "attack": "fgsm", "certify": "ibp", "limit": 20, "corruptions": corruptions}
    figures = linear.evaluate(metrics=[Survival(), MeanRadius()], **options).metrics
    for name in ("clean", "corruptions/fog/1", "corruptions"):
        assert figures[f"{name}/survival"][:2] == pytest.approx(figures[f"{name}/attacked_accuracy"][:2])
        assert figures[f"{name}/mean_radius"].value == pytest.approx(0.02 * figures[f"{name}/certified_accuracy"].value)


def test_an_abstention_counts_as_wrong_for_a_library_metric(linear):
    metric = MulticlassAccuracy(4, average="micro")
    report = linear.evaluate(metrics=[metric], certify={"sigma": 2, "n": 100})
    assert report.metrics["clean/abstained"].value > 0
    assert report.metrics["clean/multiclass_accuracy"].value == pytest.approx(report.metrics["clean/accuracy"].value)
    assert "abstention as a wrong answer" in report.warnings[-1]


def test_each_process_has_all_the_results_and_gathers_none(linear):
    class Images(SumMetric):
        def update(self, index):
            super().update(len(index))

    as_if_on_two = Images(distributed_available_fn=lambda: True, dist_sync_fn=lambda state, group: [state, state])
    assert linear.evaluate(metrics=as_if_on_two).metrics["clean/images"].value == 101


class Misspelt(Share):
    def update(self, lable):
        self.count(lable > 0)


@pytest.mark.parametrize(
    ("metrics", "options", "cause"),
    [
        ([Survival()], {}, "'attacked_prediction', which is not measured: it needs threat.eps"),
        ([MeanRadius()], {"threat": THREAT, "certify": "none"}, "'radius', which is not measured"),
        ([SureMistakes()], {"certify": {"sigma": 0.25}}, "a smoothed classifier has none"),
        ([Misspelt()], {}, "did you mean 'label'"),
        ([SureMistakes(), SureMistakes(0.9)], {}, "two metrics have the key 'sure_mistakes'"),
        ([{"name": SureMistakes(), "key": "accuracy"}], {}, "cannot have the key 'accuracy'"),
        ([{"name": SureMistakes(), "above": 1}], {}, "already made"),
        ([{"name": SureMistakes(), "format": "{}"}], {}, "metrics.0.format"),
        ([{"name": f"{LIBRARY}F1Score", "avrage": "micro"}], {}, "avrage"),
        ([{"name": f"{LIBRARY}F1Score", "average": "none"}], {}, "one number"),
        ([{"name": f"{LIBRARY}Accuracy", "top_k": 2}], {}, "failed on a trial"),
        ([f"{LIBRARY}AUROC"], {}, "failed on a trial"),
        (["f1"], {}, "file.py:Name"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(linear, metrics, options, cause):
    with pytest.raises(InputError, match=cause):
        linear.evaluate(metrics=metrics, **options)


@pytest.mark.parametrize(("late", "warning"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: torch.nan, "no finite")])
def test_a_late_failure_costs_only_its_own_figure(linear, late, warning):
    class Fragile(Metric):
        def update(self, label):
            self.real = len(label) == 101

        def compute(self):
            return torch.tensor(late() if self.real else 0.0)

    report = linear.evaluate(metrics=[Fragile()])
    assert "clean/accuracy" in report.metrics and "clean/fragile" not in report.metrics
    assert warning in report.warnings[-1]


def test_each_image_is_proved_broken_or_open(linear, tmp_path):
    report = linear.evaluate(threat=THREAT, out=tmp_path)
    with (tmp_path / "results" / "clean.csv").open() as file:
        rows = list(csv.DictReader(file))
    broken = torch.tensor([row["broken"] == "True" for row in rows])
    assert list(rows[0])[-2:] == ["broken_by", "broken"]
    # On a linear model the bracket closes, so a correct image is broken exactly where it does not hold.
    correct, holds = linear.predict() == linear.labels, linear.holds(0.08)
    assert torch.equal(broken[correct], ~holds[correct]) and not (broken & holds).any()
    assert report.metrics["clean/broken"].value == pytest.approx(int(broken.sum()) / 101)
    assert report.metrics["clean/open"].value == pytest.approx(int((~broken & ~holds).sum()) / 101)
    for options in ({"attack": "none"}, {"certify": "none"}, {"attack": {"eps": 0.2, "suite": "fgsm"}}):
        assert not {"clean/broken", "clean/open"} & linear.evaluate(threat=THREAT, **options).metrics.keys()


OWN = """
import torch
from robustlit.metrics import Share

LEAST = %s

class Own(Share):
    def __init__(self, among, above=0.0):
        super().__init__()
        self.labels, self._above = torch.tensor(among), above

    def update(self, label, confidence):
        self.count(confidence[torch.isin(label, self.labels)] > LEAST + self._above)
"""


def test_metrics_are_told_apart_by_all_their_code_and_settings(linear, tmp_path):
    def measure(file, least, *settings):
        (tmp_path / file).write_text(OWN % least)
        metric = import_function(f"{tmp_path / file}:Own")(*settings)
        return linear.evaluate(metrics=[metric]).measures["own"]

    first = measure("a.py", 0.5, [0])
    assert first == measure("moved.py", 0.5, [0])
    assert first not in (measure("edited.py", 0.1, [0]), measure("a.py", 0.5, [1]), measure("a.py", 0.5, [0], 0.1))
