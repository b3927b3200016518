"""Searches for adversarial examples: the upper end of every bracket."""

from robustlit.attacks.api import Outcome, Reached, attack, mistakes, predict, reach
from robustlit.attacks.ledger import MOST_JUDGEMENTS
from robustlit.attacks.losses import md, mdmax, mdmul, mdtrain
from robustlit.attacks.masking import Sign, check_masking
from robustlit.attacks.outside import CustomAttack
from robustlit.attacks.training import training_pgd
from robustlit.models.classifier import Classifier as Victim

__all__ = [
    "MOST_JUDGEMENTS",
    "CustomAttack",
    "Outcome",
    "Reached",
    "Sign",
    "Victim",
    "attack",
    "check_masking",
    "md",
    "mdmax",
    "mdmul",
    "mdtrain",
    "mistakes",
    "predict",
    "reach",
    "training_pgd",
]
