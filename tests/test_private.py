"""The libraries' private names stay in one module for each, and do what the rest of the package relies on."""

import ast
import gc
import logging
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import GTSRB

import robustlit
from robustlit import torch_private
from robustlit.certify.lirpa_bridge import installed
from robustlit.torch_private import Operators, patched
from robustlit.watching import Calls, by_name

PACKAGE = Path(robustlit.__file__).parent
HOMES = ("*_private.py", "lirpa_bridge.py")
PUBLIC = {"_replace", "_make", "_fields", "_asdict", "_exit"}  # of named tuples, and os._exit


def foreign_private_names(sources):
    """For each source, the private names that it takes from something, and that none of the sources defines."""
    own, used = set(PUBLIC), {name: set() for name in sources}
    for name, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.FunctionDef(name=word) | ast.ClassDef(name=word) | ast.Name(id=word, ctx=ast.Store()):
                    own.add(word)
                case ast.Attribute(value=ast.Name(id="self"), attr=word, ctx=ast.Store()):
                    own.add(word)
                case ast.Attribute(attr=word):
                    used[name].add(word)
                case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(word), *_]):
                    used[name].add(word)
                case ast.ImportFrom(module=word) | ast.alias(name=word) if word:
                    used[name].update(word.split("."))
    found = {name: {word for word in words - own if re.match("_[^_]", word)} for name, words in used.items()}
    return {name: words for name, words in found.items() if words}


def test_private_names_are_used_only_in_their_libraries_modules():
    files = [file for file in PACKAGE.rglob("*.py") if not any(map(file.match, HOMES))]
    assert foreign_private_names({str(file): file.read_text(encoding="utf-8") for file in files}) == {}


def test_the_search_finds_every_spelling():
    source = "from a._b import _c\nx._d.y = getattr(x, '_e')\nself._own = self._inherited\nx._own"
    assert foreign_private_names({"file": source}) == {"file": {"_b", "_c", "_d", "_e", "_inherited"}}


def noting(names):
    def see(func, args, kwargs):
        names.append(func.__name__.partition(".")[0])
        return func(*args, **kwargs)

    return see


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("form", [lambda layer: layer, torch.jit.script])
def test_operators_are_the_same_in_any_mode_and_form(mode, form):
    layer, features = form(nn.Linear(3, 2)), torch.rand(4, 3)
    with mode(), Calls(noting(calls := [])), Operators(noting(operators := [])):
        layer(features)
    assert operators == ["t", "addmm"] and "addmm" not in calls


def test_an_operators_arguments_are_named():
    add = torch.ops.aten.add.Tensor
    assert torch_private.is_operator(add) and not torch_private.is_operator(torch.add)
    assert list(by_name(add, (5,), {"other": 7}).items()) == [("self", 5), ("other", 7), ("alpha", 1)]


def test_a_write_through_a_view_raises_the_version():
    before = torch_private.version_of(tensor := torch.zeros(2))
    tensor[:1].add_(1)
    assert torch_private.version_of(tensor) > before


def test_a_seal_shows_who_asked_for_the_memory_and_moves_nothing():
    address = (tensor := torch.zeros(2)).data_ptr()
    for touch, intact in ((torch.sum, True), (torch.Tensor.numpy, False)):
        torch_private.seal(tensor)
        touch(tensor)
        assert (torch_private.unseal(tensor), tensor.data_ptr()) == (intact, address)


def test_a_storage_is_one_object_for_as_long_as_any_tensor_has_it():
    """The capture tells memory apart by this."""
    storage, view = weakref.ref((tensor := torch.zeros(2)).untyped_storage()), tensor.data[1:]
    del tensor
    gc.collect(0)
    assert storage() is view.untyped_storage()
    del view
    assert storage() is None


def test_every_kind_of_forward_hook_is_found():
    layer, everywhere = nn.ReLU(), nn.modules.module
    for register in (
        *(layer.register_forward_hook, layer.register_forward_pre_hook),
        *(everywhere.register_module_forward_hook, everywhere.register_module_forward_pre_hook),
    ):
        with register(print):
            assert torch_private.has_hooks(layer)
        assert not torch_private.has_hooks(layer)


def test_running_modules_come_innermost_first():
    outer = nn.Sequential(inner := nn.Identity())
    inner.forward = lambda _: list(torch_private.running_modules())
    assert outer(None) == [inner, outer]


def test_a_computed_parameter_keeps_its_history():
    layer, source = nn.Linear(1, 1), torch.ones(1, 1, requires_grad=True)
    torch_private.put_parameter(layer, "weight", 3 * source)
    assert torch.autograd.grad(layer(torch.tensor([2.0])), source)[0] == 6


def test_gtsrb_lists_its_files(tmp_path):
    (file := tmp_path / "gtsrb/GTSRB/Training/00000/a.ppm").parent.mkdir(parents=True)
    Image.new("RGB", (1, 1)).save(file)
    assert torch_private.samples_of(GTSRB(tmp_path)) == [(str(file), 0)]


def test_a_patch_is_undone_after_a_failure():
    logger = logging.Logger("patched")
    before = dict(vars(logger))
    with pytest.raises(KeyError), patched(logger, "disabled", True), patched(logger, "info", print):
        assert logger.disabled and logger.info is print
        raise KeyError
    assert vars(logger) == before


@pytest.mark.skipif(not installed(), reason="auto_LiRPA is not installed")
def test_auto_lirpa_leaves_no_trace_on_the_process():
    program = """
import logging, sys, torch
from robustlit.certify import make_engine
make_engine(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2, 2)), (1, 1, 2), engine="auto_lirpa")
print(logging.root.handlers, "numpy.lib.arraysetops" in sys.modules, hasattr(torch._C.Node, "__getitem__"))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert (ran.stdout, ran.stderr) == ("[] False False\n", "")
