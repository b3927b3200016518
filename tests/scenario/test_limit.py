import numpy as np
import pytest
import torch
from torch import nn

import robustlit
from robustlit.data import from_arrays
from robustlit.errors import InputError
from robustlit.evaluation.sampling import sample_for
from robustlit.scenario import Scenario

COUNTS = [300, 60, 30, 8, 2]
LABELS = np.repeat(np.arange(5), COUNTS)
LONE = Scenario(name="lone", threats=[{"sources": [1, 2, 3, 4], "targets": [0]}])
TEAM = Scenario(name="team", threats=[{"sources": [3, 4], "targets": [0, 1]}], team={"need": 2})


def test_sources_come_into_a_sample_in_which_every_image_is_as_likely():
    images = from_arrays(np.zeros((400, 1, 1)), LABELS)
    games, drawn = [LONE.resolve(images.classes)], torch.zeros(5)
    for seed in range(1000):
        counts = sample_for(games, images, 50, seed=seed).labels.bincount(minlength=5)
        assert counts[:4].all()
        drawn += counts
    np.testing.assert_allclose(drawn / 1000, np.array(COUNTS) / 8, atol=0.05)


def test_a_rarer_source_gets_a_stand_in_that_counts_for_no_accuracy(tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 5))
    network[1].load_state_dict({"weight": torch.zeros(5, 4), "bias": torch.eye(5)[0]})

    def evaluate(limit, **more):
        options = {"threat": {"eps": 0.01}, "attack": "fgsm", "certify": "ibp", "scenario": [LONE, TEAM]}
        return robustlit.evaluate(network, (np.zeros((400, 2, 2)), LABELS), limit=limit, **options, **more)

    report = evaluate(8, out=tmp_path)
    assert "outside the sample" in report.sets["clean"].origin["notes"][0]
    accuracy, lone, team = (
        report.metrics[f"clean/{key}"] for key in ("accuracy", "group/lone/attacked", "group/team/attacked")
    )
    assert (accuracy.value, accuracy.n, lone.n, team.n, team.value) == (0.75, 8, 2, 2, 1)
    assert {risk.source for risk in report.sets["clean"].groups["lone"].risks} == set("1234")
    assert len((tmp_path / "results" / "clean.csv").read_text().splitlines()) == 1 + 8
    with pytest.raises(InputError, match="no test image among the 3 evaluated"):
        evaluate(3)
