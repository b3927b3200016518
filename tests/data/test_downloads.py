"""Downloads, from a server on the loopback interface that each test fills."""

import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from torchvision import datasets

from robustlit.data import as_image_set, load_corrupted_sets, load_test_set, numbered
from robustlit.data.classes import CIFAR10
from robustlit.data.downloads import locate
from robustlit.errors import InputError
from robustlit.settings.catalogue import CATALOGUE
from robustlit.settings.data import DataSettings


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path[1:] in self.server.files else 404)
        self.end_headers()

    def do_GET(self):
        self.server.requests.append(self.path[1:])
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path[1:], b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, entry in CATALOGUE.items():  # no test can reach a real address
        monkeypatch.setitem(CATALOGUE, name, entry._replace(files={}))
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.files, http.requests, http.url = {}, [], f"http://127.0.0.1:{http.server_port}/"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()


def md5(content):
    return hashlib.md5(content).hexdigest()


def publish(server, name, files):
    server.files.update(files)
    CATALOGUE[name] = CATALOGUE[name]._replace(files={server.url + file: f"md5:{md5(files[file])}" for file in files})


def tarred(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def files_in(folder):
    return sorted(
        file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"
    )


def test_every_published_set_has_a_folder_and_checksums():
    fetched = {name: entry for name, entry in CATALOGUE.items() if entry.files or entry.torchvision}
    assert CATALOGUE.keys() - fetched.keys() == {"digits", "badges", "imagenet"}
    assert all(entry.folder for entry in fetched.values())
    assert [name for name, entry in fetched.items() if not all(entry.files.values())] == ["imagenet_sketch"]


def test_a_set_is_fetched_once_and_read(server, tmp_path, noise):
    members = {"mnist_c/fog/test_images.npy": npy(noise(2, 28, 28, 1)), "mnist_c/fog/test_labels.npy": npy([4, 2])}
    publish(server, "mnist_c", {"mnist_c.zip": zipped(members)})
    for _ in range(2):
        published = load_corrupted_sets("mnist_c", as_image_set("digits"), root=str(tmp_path), download=True)
        assert published.sets["fog", 1].labels.tolist() == [4, 2]
    assert (server.requests, files_in(tmp_path)) == (["mnist_c.zip"], sorted(members))


def test_plain_files_are_fetched_too(server, tmp_path, noise):
    files = {"cifar10.1_v6_data.npy": npy(noise(2, 32, 32, 3)), "cifar10.1_v6_labels.npy": npy([9, 3])}
    publish(server, "cifar10_1", files)
    assert load_test_set(DataSettings(name="cifar10_1", root=str(tmp_path), download=True)).labels.tolist() == [9, 3]


@pytest.mark.parametrize(("sent", "cause"), [(b"<html>Busy</html>", "checksum"), (100, "checksum"), (None, "404")])
def test_a_failed_download_never_looks_finished_and_the_next_goes_on(server, tmp_path, sent, cause):
    good = tarred({"zoom_blur/b": b"b"})
    publish(server, "imagenet_c", {"noise.tar": tarred({"shot_noise/a": b"a"}), "blur.tar": good})
    del server.files["blur.tar"]
    if sent:
        server.files["blur.tar"] = good[:sent] if isinstance(sent, int) else sent
    with pytest.raises(InputError, match=cause):
        locate("imagenet_c", str(tmp_path), download=True)
    assert files_in(tmp_path) == [".ImageNet-C.downloads/noise.tar"]
    server.files["blur.tar"] = good
    assert files_in(locate("imagenet_c", str(tmp_path), download=True)) == ["shot_noise/a", "zoom_blur/b"]
    assert server.requests.count("noise.tar") == 1


@pytest.mark.parametrize(
    "files",
    [
        {"a.tar": tarred({"../../escaped": b"x"})},
        {"a.tar": tarred({"link": "../..", "link/escaped": b"x"})},
        {"a.zip": zipped({"../../escaped": b"x"})},
        {"a.zip": b"<html>Sign in</html>"},
    ],
)
def test_archives_unpack_only_inside_their_folder(server, tmp_path, files):
    publish(server, "imagenet_a", files)
    with pytest.raises(InputError, match="cannot unpack"):
        locate("imagenet_a", str(tmp_path / "root"), download=True)
    assert files_in(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "loader", "last"), [("mnist", "MNIST", "9"), ("fashion_mnist", "FashionMNIST", "Ankle boot")]
)
def test_mnist_through_torchvision(server, tmp_path, monkeypatch, noise, name, loader, last):
    pixels = noise(2, 28, 28)
    for split in ("train", "t10k"):
        server.files[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(
            struct.pack(">4I", 2051, 2, 28, 28) + pixels.tobytes()
        )
        server.files[f"{split}-labels-idx1-ubyte.gz"] = gzip.compress(struct.pack(">2I2B", 2049, 2, 0, 9))
    monkeypatch.setattr(getattr(datasets, loader), "mirrors", [server.url])
    monkeypatch.setattr(
        getattr(datasets, loader), "resources", [(file, md5(server.files[file])) for file in server.files]
    )
    data, good = DataSettings(name=name, root=str(tmp_path), download=True), dict(server.files)
    server.files["t10k-labels-idx1-ubyte.gz"] = b"<html>Busy</html>"
    with pytest.raises(InputError, match=f"cannot download {name}"):
        load_test_set(data)
    assert files_in(tmp_path) == []
    server.files.update(good)
    images = load_test_set(data)
    assert images.classes[images.labels[1]] == last
    assert torch.equal(images.batch(slice(2)).images[:, 0], torch.tensor(pixels) / 255)


@pytest.mark.parametrize(
    ("name", "classes"), [("cifar10", CIFAR10), ("cifar100", tuple(f"c{n}" for n in numbered(100)))]
)
def test_cifar_through_torchvision(server, tmp_path, monkeypatch, noise, name, classes):
    loader, pixels = getattr(datasets, name.upper()), noise(2, 3, 32, 32)
    batch = pickle.dumps({"data": pixels.reshape(2, -1), "labels": [3, 8]})
    meta = pickle.dumps({"names": list(classes)})
    archive = tarred({f"{loader.base_folder}/batch": batch, f"{loader.base_folder}/meta": meta}, "w:gz")
    server.files[loader.filename] = archive
    small = {
        "url": server.url + loader.filename,
        "tgz_md5": md5(archive),
        "train_list": [["batch", md5(batch)]],
        "test_list": [["batch", md5(batch)]],
        "meta": {"filename": "meta", "key": "names", "md5": md5(meta)},
    }
    for key, value in small.items():
        monkeypatch.setattr(loader, key, value)
    images = load_test_set(DataSettings(name=name, root=str(tmp_path), download=True))
    assert (images.classes, images.labels.tolist()) == (classes, [3, 8])
    assert torch.equal(images.batch(slice(2)).images, torch.tensor(pixels) / 255)
