import random

import numpy as np
import torch
from torch import nn

import robustlit
from robustlit.randomness import global_states


class Jitter(nn.Module):
    def forward(self, images):
        return images + random.gauss(0, 0.5) + torch.from_numpy(np.random.randn(*images.shape)).float()


def test_a_network_that_draws_from_python_and_numpy_is_evaluated_from_the_seed_alone():
    network, cpu = nn.Sequential(Jitter(), nn.Flatten(), nn.Linear(4, 3)), torch.device("cpu")
    data, reports = (torch.rand(12, 1, 2, 2), torch.arange(12) % 3), []
    for _ in range(2):
        random.random(), np.random.rand()
        before = global_states(cpu)
        reports.append(
            robustlit.evaluate(network, data, threat={"eps": 0.1}, certify={"method": "none"}, attack="none")
        )
        assert global_states(cpu) == before
    assert reports[0].metrics == reports[1].metrics
