"""Networks: building the built-in ones and users' own, and loading trained ones safely."""

from robustlit.models.building import build_network
from robustlit.models.card import Card, network_and_card
from robustlit.models.checks import check_network, weights_digest
from robustlit.models.classifier import Classifier
from robustlit.models.layers import Normalize
from robustlit.models.loaded import LoadedModel
from robustlit.models.loading import load_model, read_card
from robustlit.plugins.importing import import_function
from robustlit.settings.model import NETWORKS

__all__ = [
    "NETWORKS",
    "Card",
    "Classifier",
    "LoadedModel",
    "Normalize",
    "build_network",
    "check_network",
    "import_function",
    "load_model",
    "network_and_card",
    "read_card",
    "weights_digest",
]
