import json
import shutil
from hashlib import blake2b, sha256
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import robustlit
from robustlit.cli import main
from robustlit.data import as_image_set, decoding, load_shift, load_test_set, load_training_sets, pin_splits, storage
from robustlit.data.identity import pixel_keys
from robustlit.data.record import record_in
from robustlit.data.sketches import shares_a_triple, sketch
from robustlit.errors import InputError
from robustlit.settings.data import DataSettings, HeldOut, ShiftSettings

PIXELS = np.random.default_rng(0).integers(256, size=(200, 6, 6), dtype=np.uint8)
TRAIN, FRESH, COPIES = range(100), range(100, 120), [3, 4, 50]
RELEASED_PART = [20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39]


def refused():
    return pytest.raises(InputError, match="images that the model was trained on")


def save(folder, rows, suffix="png", *, name="{:03}".format, mode="L", **options):
    for row in rows:
        (folder / str(row % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).convert(mode).save(folder / str(row % 2) / f"{name(row)}.{suffix}", **options)
    return folder


def arrays(rows):
    return PIXELS[list(rows)], np.array(rows) % 2


def rows_of(images):
    found = images.batch(slice(None)).images[:, 0].mul(255).round().byte().numpy()
    return sorted(int((image == PIXELS).all((1, 2)).argmax()) for image in found)


def record_of(path, **more):
    return HeldOut.model_validate_json(
        pin_splits(DataSettings(path=str(path), **more), seed=0).held_out.model_dump_json()
    )


@pytest.fixture
def photos(tmp_path):
    save(tmp_path / "photos" / "train", TRAIN)
    save(tmp_path / "photos" / "test", FRESH)
    save(tmp_path / "photos" / "test", COPIES, "bmp")
    return tmp_path / "photos"


def test_the_held_out_part_is_found_in_any_lossless_form_once_the_original_is_gone(tmp_path):
    record = record_of(original := save(tmp_path / "set", TRAIN))
    held = rows_of(as_image_set(original, held_out=record))
    assert len(held) == 20
    save(original, TRAIN, compress_level=1)
    assert rows_of(as_image_set(original, held_out=record)) == held
    shutil.rmtree(original)
    images, labels = arrays(TRAIN[::-1])
    renamed = save(tmp_path / "renamed", TRAIN, "tiff", name=lambda row: 999 - row, mode="RGB")
    for form in (renamed, (images, labels), (images / 255, labels), (images.astype(np.uint16) * 257, labels)):
        assert rows_of(as_image_set(form, held_out=record)) == held
    for altered in (range(101), range(99), range(40), range(50, 200)):
        with refused():
            as_image_set(arrays(altered), held_out=record)
    assert len(as_image_set(arrays(range(100, 200)), held_out=record)) == 100


def test_a_set_that_was_saved_again_with_loss_is_refused_in_its_old_place(tmp_path):
    record = record_of(save(tmp_path / "set", TRAIN))
    shutil.rmtree(tmp_path / "set")
    with refused():
        as_image_set(save(tmp_path / "set", TRAIN, "jpg"), held_out=record)


def test_copies_leave_the_test_split_with_or_without_the_training_split(photos, tmp_path):
    record = record_of(photos)
    assert rows_of(as_image_set(photos, held_out=record)) == list(FRESH)
    assert len(as_image_set(photos)) == 23  # for a model from elsewhere
    shutil.rmtree(photos / "train")
    assert rows_of(as_image_set(shutil.move(photos / "test", tmp_path / "moved"), held_out=record)) == list(FRESH)
    for altered in ([*FRESH[1:], *COPIES], TRAIN):
        with refused():
            as_image_set(arrays(altered), held_out=record)


def test_other_sets_and_shifts_are_compared_with_the_training_split(photos, tmp_path):
    record = record_of(photos)
    mixed = save(tmp_path / "mixed", [7, 150, 151])
    clean = as_image_set(photos, held_out=record)
    assert rows_of(load_shift(ShiftSettings(path=str(mixed)), clean, seed=0)) == [150, 151]
    for data in (photos / "train", arrays([7]), ImageFolder(photos / "train")):
        with refused():
            as_image_set(data, held_out=record)
    with refused():
        load_shift(ShiftSettings(path=str(photos / "train")), clean, seed=0)


def test_a_dataset_that_resizes_the_training_folder_is_refused(photos):
    resized = ImageFolder(photos / "train", transforms.Compose([transforms.Resize(4), transforms.ToTensor()]))
    with refused():
        as_image_set(resized, held_out=record_of(photos, size=4))


def test_an_image_that_moved_from_training_to_test_is_refused(photos):
    (photos / "test" / "0" / "004.bmp").unlink()
    record = record_of(photos)
    (photos / "train" / "0" / "010.png").rename(photos / "test" / "0" / "010.png")
    with refused():
        as_image_set(photos, held_out=record)


def test_jpeg_files_are_recognised_under_another_decoder(tmp_path, monkeypatch):
    record = record_of(path := save(tmp_path / "set", TRAIN, "jpg"))
    held = as_image_set(path, held_out=record).indices
    path = shutil.move(path, tmp_path / "elsewhere")
    decode = decoding.FileReader.original
    monkeypatch.setattr(decoding.FileReader, "original", lambda *args: decode(*args).point(lambda level: level ^ 1))
    storage._kept.cache_clear()
    assert torch.equal(as_image_set(path, held_out=record).indices, held)
    (path / "0" / "000.jpg").unlink()
    with refused():
        as_image_set(path, held_out=record)


@pytest.mark.parametrize("given", [True, False])
def test_validation_holds_no_training_image_and_test_none_of_either(tmp_path, given):
    parts = {"train": [*TRAIN, *TRAIN[:60]], "test": [*FRESH, 130]} | ({"val": [5, 130, 131]} if given else {})
    np.savez(
        tmp_path / "s.npz", **{f"{x}_{part}": arrays(rows)["xy".index(x)] for part, rows in parts.items() for x in "xy"}
    )
    data = pin_splits(DataSettings(path=str(tmp_path / "s.npz"), validation=0.3), seed=0)
    train, validation, test = (set(rows_of(part)) for part in (*load_training_sets(data, seed=0), load_test_set(data)))
    assert validation
    assert not (train & validation or train & test or validation & test)


def test_a_published_split_stays_whole_and_its_training_split_is_no_test(tmp_path):
    digits = as_image_set("digits").batch(slice(50))
    np.savez(tmp_path / "s.npz", x_train=digits.images, y_train=digits.labels, x_test=PIXELS[:2], y_test=[0, 1])
    whole = as_image_set("digits", held_out=record_of(tmp_path / "s.npz"))
    assert (len(whole), whole.origin["notes"][0][:2]) == (1000, "50")
    data = pin_splits(DataSettings(name="digits"), seed=0)
    with refused():
        as_image_set(load_training_sets(data, seed=0).train.batch(slice(9))[:2], held_out=data.held_out)


def test_no_two_images_can_be_checked_against_the_record(photos):
    record, keys = record_of(photos), pixel_keys(as_image_set(arrays(TRAIN)))
    text = record.model_dump_json()
    assert len(text) < 6000
    assert not any(f"{key:016x}"[:10] in text for key in keys.tolist())
    assert not any(shares_a_triple(keys[list(pair)], record.sketches[0]) for pair in combinations(range(30), 2))


def test_a_sketch_stays_small_finds_a_part_and_takes_no_other_set_for_it():
    keys, others = np.random.default_rng(0).integers(2**64, size=(2, 60_000), dtype=np.uint64)
    kept = sketch(keys)
    assert len(kept.triples) == 2048
    assert [shares_a_triple(part, kept) for part in (keys[:12_000], keys[::3], others)] == [True, True, False]


def released_record(path):
    """As version 0.1.0 wrote it, for these files at seed 0."""
    files = sorted(path.glob("*/*"))
    keys = [f"h{blake2b(file.read_bytes(), digest_size=8).hexdigest()}" for file in files]
    fingerprint = f"h{sha256(ascii((keys, [file.parent.name for file in files])).encode()).hexdigest()[:32]}"
    held_out = {"share": 0.2, "seed": 0, "block": None, "fingerprint": fingerprint, "witnesses": keys[20:36]}
    return record_in({"data": {"name": None, "path": str(path), "held_out": held_out}}, (1, 6, 6))


def test_released_records_find_the_same_part_and_go_by_their_path(tmp_path, photos):
    record = released_record(path := save(tmp_path / "set", TRAIN))
    assert rows_of(as_image_set(path, held_out=record)) == RELEASED_PART
    assert rows_of(as_image_set(path, held_out=record_of(path))) == RELEASED_PART
    assert rows_of(as_image_set(arrays(TRAIN), held_out=record)) == RELEASED_PART
    assert record.witnesses[0] not in record.model_dump_json()
    with refused():
        as_image_set(save(path, TRAIN, compress_level=0), held_out=record)
    assert len(as_image_set(arrays(FRESH), held_out=record)) == 20
    record = record_in({"data": {"path": str(photos), "held_out": None}}, (1, 6, 6))
    assert rows_of(as_image_set(photos, held_out=record)) == list(FRESH)
    with refused():
        as_image_set(photos / "train", held_out=record)
    moved = shutil.move(photos, tmp_path / "set" / "photos")
    assert rows_of(as_image_set(moved, held_out=record)) == list(FRESH)
    with refused():
        as_image_set(moved / "train", held_out=record)


def test_a_damaged_record_is_refused(photos):
    record = record_of(photos)
    damaged = tuple(known.model_copy(update={"seen": "AAAA"}) for known in record.known)
    with pytest.raises(InputError, match="damaged"):
        as_image_set(photos, held_out=record.model_copy(update={"known": damaged}))


def test_training_and_later_evaluations_agree(photos, tmp_path, capsys):
    def run(*words, out):
        if main([*map(str, words), f"out={tmp_path / out}"]):
            return capsys.readouterr().err
        return json.loads((tmp_path / out / "report.json").read_text())["metrics"]["clean/accuracy"]

    quick = "digits_standard threat=null model=mlp trainer.max_epochs=1 checkpoints.count=0"
    trained = run("train", *quick.split(), f"data.path={photos}", out="run")
    best = tmp_path / "run" / "checkpoints" / "best.ckpt"
    assert trained["n"] == 20
    assert "was trained on" in run("evaluate", best, f"data.path={photos / 'train'}", out="train")
    assert run("evaluate", best, "data.held_out=null", out="all")["n"] == 23
    shutil.rmtree(photos / "train")
    assert run("evaluate", best, f"data.path={photos / 'test'}", out="test") == trained
    model, data = robustlit.load_model(best), arrays([*COPIES, *FRESH])
    assert robustlit.evaluate(model, data).metrics["clean/accuracy"].value == trained["value"]
    assert robustlit.evaluate(model, data, held_out=None).metrics["clean/accuracy"].n == 23


def test_training_images_in_half_precision_are_left_out(photos):
    images, labels = arrays([*TRAIN[:30], *FRESH])
    assert rows_of(as_image_set(((images / 255).astype(np.float16), labels), held_out=record_of(photos))) == [*FRESH]
