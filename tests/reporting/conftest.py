"""Made-up reports, with every section or with next to none."""

import base64
import io
import random

import pytest
from PIL import Image
from scipy.stats import beta

from robustlit.evaluation.report import Report
from robustlit.measures import Estimate

CATEGORIES = {
    "noise": ["gaussian_noise", "shot_noise", "impulse_noise"],
    "blur": ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur"],
    "weather": ["snow", "frost", "fog", "brightness"],
    "digital": ["contrast", "elastic_transform", "pixelate", "jpeg_compression"],
}


def share(value, n=1000):
    k = round(value * n)
    low = beta.ppf(0.025, k, n - k + 1) if k else 0
    high = beta.ppf(0.975, k + 1, n - k) if k < n else 1
    return Estimate(value=k / n, n=n, interval=(low, high))


def png(seed):
    file = io.BytesIO()
    Image.frombytes("L", (28, 28), random.Random(seed).randbytes(784)).save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def small_report(metrics=None, *, data="digits", fingerprint="f00d", digest="", sha256="a" * 64, curve=(), **fields):
    """Accuracy 95%, certified 80% and attacked 90% at L-infinity 0.1, unless told otherwise."""
    if metrics is None:
        metrics = {"accuracy": 0.95, "certified_accuracy": 0.8, "attacked_accuracy": 0.9}
    figures = {
        key if "/" in key else f"clean/{key}": value if isinstance(value, Estimate) else share(value)
        for key, value in metrics.items()
    }
    clean = {"kind": "clean", "origin": {"name": data}, "fingerprint": fingerprint, "size": 1000, "digest": digest}
    clean["curve"] = [{"radius": radius, "certified_accuracy": share(value)} for radius, value in curve]
    defaults = {
        "sets": {"clean": clean},
        "classes": ["0", "1"],
        "model": {"source": "best.ckpt", "sha256": sha256},
        "threat": {"eps": 0.1},
        "certifier": {"method": "auto", "engine": "native", "precision": "float32"},
        "attack": {"suite": "pgd", "eps": 0.1},
        "seed": 0,
    }
    return Report.model_validate(defaults | {"metrics": figures} | fields)


def full_report(*, classes=tuple("0123456789"), shift="handwriting", scenario="exam", severities=2, **fields):
    draw, metrics, sets, pictures = random.Random(0), {}, {}, []
    sources, targets = classes[: len(classes) * 7 // 10][:50], classes[len(classes) * 7 // 10 :][:10]

    def add(name, kind, accuracy, n, costly):
        wrong = (1 - accuracy) * 0.3
        values = {"certified_accuracy": accuracy * 0.9, "attacked_accuracy": accuracy * 0.95}
        for table, correct in (("confusion", accuracy), ("confusion_attacked", accuracy * 0.95)):
            values[f"{table}/correct_certified"] = accuracy * 0.9
            values[f"{table}/correct_uncertified"] = correct - accuracy * 0.9
            values[f"{table}/incorrect_certified"] = wrong
            values[f"{table}/incorrect_uncertified"] = 1 - correct - wrong
        for game, strength in ((scenario, 0.99), ("targeted", 1), ("untargeted", 0.95)):
            values[f"group/{game}/certified"] = accuracy * strength * 0.95
            values[f"group/{game}/attacked"] = accuracy * strength
        values[f"group/{scenario}/target_accuracy"] = accuracy
        if costly < n:
            values["sample_accuracy"] = accuracy
        metrics[f"{name}/accuracy"] = share(accuracy, n)
        metrics.update({f"{name}/{key}": share(value, costly) for key, value in values.items()})
        if name != "clean":
            metrics[f"{name}/drop"] = Estimate(value=0.95 - accuracy, n=n)
            metrics[f"{name}/incorrect_certified_growth"] = Estimate(value=wrong - 0.015, n=costly)
        if kind is None:
            return
        risks = [
            {"source": source, "target": target, "n": 100, "reached": (k := draw.choice([0, 0, 1, 9])), "open": 2 * k}
            for source in sources
            for target in targets
        ]
        sets[name] = {
            "kind": kind,
            "origin": {"name": "digits", "split": "test"},
            "generated": kind == "corruption",
            "fingerprint": f"f00d{name}",
            "size": n,
            "proved_by": {"ibp": 800, "crown": 70},
            "broken_by": {"pgd": 48},
            "curve": [{"radius": r / 20, "certified_accuracy": share(accuracy * (1 - r**3 / 80))} for r in range(5)],
            "class_accuracy": {label: Estimate(value=accuracy * draw.uniform(0.9, 1), n=100) for label in classes},
            "confused_pairs": [
                {"label": classes[at], "prediction": classes[at - 1], "count": 9 - at, "certified": 3 - at}
                for at in range(3)
            ],
            "groups": {scenario: {"need": None, "trials": 700, "risks": risks}},
        }
        kinds = ["corruption"] if kind == "corruption" else ["incorrect_certified", "attack", "impersonation"] * 4
        for index, what in enumerate(kinds):
            picture = {"kind": what, "set": name, "index": index, "png": png(index)}
            picture |= {"label": classes[0], "prediction": classes[-1]}
            if what in ("attack", "impersonation"):
                picture |= {"original_png": png(-index), "scenario": scenario if what == "impersonation" else None}
            pictures.append(picture)

    add("clean", "clean", 0.95, 1000, 1000)
    add(shift, "shift", 0.7, 500, 500)
    categories = {name: category for category, names in CATEGORIES.items() for name in names[:severities]}
    for name, category in categories.items():
        harm = draw.uniform(0.01, 0.15)
        for severity in range(1, severities + 1):
            add(f"corruptions/{name}/{severity}", "corruption", 0.95 - harm * severity, 1000, 100)
            metrics[f"corruptions/severity/{severity}/error"] = share(0.1 * severity)
        metrics[f"corruptions/{name}/error"] = metrics[f"corruptions/category/{category}/error"] = share(3 * harm)
        metrics[f"corruptions/{name}/ce"] = Estimate(value=8 * harm, n=1000)
    add("corruptions", None, 0.72, 1000, 100)
    metrics["corruptions/mean_error"] = share(0.28)
    metrics["corruptions/mce"], metrics["corruptions/relative_mce"] = (
        Estimate(value=0.767, n=1000),
        Estimate(value=1.05, n=1000),
    )
    metrics["perturbations/tilt/flip_probability"] = metrics["perturbations/mean_flip_probability"] = share(0.04)
    metrics["perturbations/tilt/top5_distance"] = Estimate(value=1.75, n=1000)
    metrics["perturbations/tilt/accuracy"] = share(0.9)
    followed = ["clean/accuracy", "clean/certified_accuracy", f"{shift}/accuracy", "corruptions/mean_error"]
    history = [
        {
            "checkpoint": f"step{step}.ckpt",
            "step": step,
            "metrics": {key: share(metrics[key].value * step / 400, 200) for key in followed},
        }
        for step in (100, 200, 400)
    ]
    signs = [{"check": "zero gradients", "found": False, "detail": "0 of 64 images have one"}]
    defaults = {
        "sets": sets,
        "classes": list(classes),
        "attack": {"suite": "strong", "eps": 0.1, "masking": signs},
        "corruptions": {"source": "generated", "generated": True, "categories": categories, "baseline": "standard"},
        "perturbations": {"source": "generated", "generated": True},
        "history": history,
        "pictures": pictures,
        "config": {"seed": 0, "data": {"name": "digits"}},
        "versions": {"robustlit": "0.1.0"},
    }
    return small_report(metrics, **defaults | fields)


@pytest.fixture(scope="session")
def figure():
    return share


@pytest.fixture(scope="session")
def small():
    return small_report


@pytest.fixture(scope="session")
def full():
    return full_report
