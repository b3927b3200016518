import subprocess
import sys

import pytest

from robustlit.config import Request, recipes
from robustlit.errors import InputError

CLEAN = "data: {name: digits}\nmethod: crown_ibp\nthreat:\n  eps: 8/255\nwandb:\n  mode: off\n  name: café\n"


def config(*overrides, source="quickstart"):
    return Request.read(source, overrides).config()


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_is_whole_and_says_how_to_run_it(name):
    recipe = config(source=name)
    recipe.method.check(recipe.threat)
    assert recipe.data.name or recipe.data.path
    assert recipes()[name]


def test_fractions_and_off_mean_what_the_user_meant():
    found = config("threat.eps=8/255", "wandb.mode=off", "attack.eps=16/255", "certify.radii=[1/255, 0.2]")
    assert (found.threat.eps, found.attack.eps, found.certify.radii) == (8 / 255, 16 / 255, (1 / 255, 0.2))
    assert found.wandb.mode == "off"


@pytest.mark.parametrize("text", ["007", "1e3", "a #1", "1.10", "2027-01-04", "runs/a=b"])
def test_a_folder_name_stays_as_typed(text):
    assert config(f"out={text}").out == text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{CLEAN}\n\n".encode(),
    ],
)
def test_a_file_as_windows_saves_it_is_the_same_config(tmp_path, content):
    (clean := tmp_path / "clean.yaml").write_text(CLEAN, encoding="utf-8")
    (saved := tmp_path / "saved.yaml").write_bytes(content)
    assert config(source=str(saved)) == config(source=str(clean))
    assert config(source=str(saved)).wandb.name == "café"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("threat.epss=0.1", "unknown key 'threat.epss'; did you mean 'threat.eps'"),
        ("traner.max_epochs=1", "did you mean 'trainer'"),
        ("trainer.max_epoch=1", "did you mean 'trainer.max_epochs'"),
        ("method.name=crown-ibp", "did you mean 'crown_ibp'"),
        ("method.sigma=0.1", "unknown key 'method.sigma'"),
        ("attack.suite=strng", "attack.suite cannot be 'strng'; did you mean 'strong'"),
        ("threat.norm=LINF", "did you mean 'linf'"),
        ("threat.eps=8", "did you mean 8/255"),
        ("attack.eps=8", "did you mean 8/255"),
        ("threat.eps=-1", "threat.eps cannot be -1"),
        ("threat.eps=nan", "threat.eps"),
        ("data.limt=3", "did you mean 'data.limit'"),
        ("model.shap=3", "did you mean 'model.shape'"),
        ("data.limit=0", "data.limit cannot be 0"),
        ("data.name=cifar-10", "did you mean 'cifar10'"),
        ("shifts.clean.name=digits", "a shift cannot be called 'clean'"),
        ("threat=null", "scenario needs a threat"),
        ("seed", "expected key=value"),
        ("seed=${nowhere}", "nowhere"),
    ],
)
def test_a_mistake_is_refused_with_its_key(override, message):
    with pytest.raises(InputError, match=message):
        config(override)


def test_a_key_with_nothing_after_it_is_empty(tmp_path):
    game = "scenario:\n  name: door\n  description:\n  threats: [{sources: 0, targets: 1}]\n"
    (path := tmp_path / "blank.yaml").write_text(f"{CLEAN}  tags:\n{game}attack:\n  custom:\n", encoding="utf-8")
    found = config(source=str(path))
    assert (found.scenario[0].description, found.wandb.tags, found.attack.custom) == ("", (), ())


def test_a_no_break_space_from_a_web_page_is_named(tmp_path):
    (file := tmp_path / "pasted.yaml").write_text("seed:\N{NO-BREAK SPACE}1\nout: here\n", encoding="utf-8")
    with pytest.raises(InputError, match="no-break space"):
        config(source=str(file))


def test_choosing_anew_drops_what_belonged_to_the_old_choice():
    found = config("data.path=mine.npz", "model.factory=nets.py:make", "method.name=gaussian_noise")
    assert (found.data.name, found.model.name, found.method.name) == (None, None, "gaussian_noise")
    assert found.data.batch_size == config().data.batch_size


def test_own_settings_go_with_the_code_that_they_were_for():
    defaults = {"model": {"name": "nets.py:Wide", "width": 3, "mean": 0.5}}
    assert Request.read(None, ["model.depth=2"]).config(defaults).model.own_settings == {"width": 3, "depth": 2}
    chosen = Request.read(None, ["model.name=mlp"]).config(defaults).model
    assert (chosen.own_settings, chosen.mean) == ({}, (0.5,))


@pytest.mark.parametrize("text", ["${", "???", "\\${seed}", "${nowhere}"])
def test_a_checkpoints_text_passes_through_a_merge_as_it_is(text):
    found = Request.read(None, ["data.limit=3", "threat.eps=0.1"]).config({"data": {"path": text}, "threat": text})
    assert (found.data.path, found.data.limit, found.threat.eps) == (text, 3, 0.1)


def test_a_short_form_and_a_key_under_it_go_together():
    assert config("method=gaussian_noise", "method.sigma=0.5").method.noise(None) == 0.5


def test_the_users_interpolations_resolve_and_a_checkpoints_do_not(monkeypatch):
    monkeypatch.setenv("SECRET", "hush")
    assert config("attack.eps=${threat.eps}").attack.eps == config().threat.eps
    inherited = Request.read(None).config({"data": {"path": "${oc.env:SECRET}"}})
    assert inherited.data.path == "${oc.env:SECRET}"


@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["train", "quickstart", "sead=1"], ["evaluate", "m", "x=1"]]
)
def test_help_and_config_errors_do_not_wait_for_torch(arguments):
    code = f"""
import sys
from robustlit.cli import main
try:
    main({arguments})
finally:
    print("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")


@pytest.mark.parametrize("method", ["{width: 0.2}", "{name: null}"])
def test_a_method_without_a_name_is_told_so(method):
    with pytest.raises(InputError, match=r"^method\.name is required$"):
        Request.read(None, [f"method={method}"]).config()
