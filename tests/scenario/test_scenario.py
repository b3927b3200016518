import subprocess
import sys

import pytest
import torch

from robustlit.errors import InputError
from robustlit.scenario import Scenario, builtin_scenarios, load_scenario

ANIMALS = ["cat", "dog", "fox", "owl"]
FROM_ONE = [str(number) for number in range(1, 41)]


def numerals(count):
    return [str(number) for number in range(count)]


def pairs_of(game):
    return {tuple(pair) for pair in game.pairs.nonzero().tolist()}


@pytest.fixture
def written(tmp_path):
    def load(text):
        (tmp_path / "mine.yaml").write_text(text)
        return load_scenario(str(tmp_path / "mine.yaml"))

    return load


def test_every_builtin_resolves_describes_itself_and_survives_a_checkpoint():
    for name, description in builtin_scenarios().items():
        scenario = load_scenario(name)
        assert scenario.name == name and description and "\n" not in description
        assert scenario.resolve(numerals(60)).pairs.any()
        assert Scenario.model_validate(scenario.model_dump(mode="json")) == scenario


def test_the_exam_and_the_bank():
    exam = load_scenario("exam").resolve([f"{number:02}" for number in range(60)])
    assert pairs_of(exam) == {(student, instructor) for student in range(50) for instructor in range(50, 60)}
    sections = load_scenario("exam_sections").resolve(numerals(60))
    assert pairs_of(sections) == {(s, 50 + s // 10 * 2 + i) for s in range(50) for i in range(2)}
    bank = load_scenario("bank").resolve(FROM_ONE)
    assert pairs_of(bank) == {(burglar, staff) for burglar in range(5) for staff in range(5, 10)}
    assert (bank.need, bank.reuse, bank.must_include) == (3, False, ())
    manager = load_scenario("bank_manager").resolve(FROM_ONE)
    assert (manager.reuse, manager.must_include) == (True, (5,))


@pytest.mark.parametrize("classes", [numerals(43), sorted(numerals(43)), [f"{n:05}" for n in range(43)]])
def test_the_traffic_signs_are_the_papers_in_any_order_of_folders(classes):
    slower = {0: [], 1: [], 2: [0], 3: [0, 1], 4: [0, 1], 5: [0, 1], 6: [0, 1], 7: [0, 1, 2], 8: [0, 1, 2, 3]}
    found = pairs_of(load_scenario("traffic_signs").resolve(classes))
    expected = {(source, target) for source, more in slower.items() for target in [14, 15, 17, *more]}
    assert {(int(classes[source]), int(classes[target])) for source, target in found} == expected


def test_targeted_draws_one_other_class_for_each_image_whatever_its_batch():
    game = load_scenario("targeted").resolve(ANIMALS)
    labels, indices = torch.ones(900, dtype=torch.long), torch.arange(900)
    targets = game.targets_of(labels, indices, seed=1)
    assert targets.sum(dim=1).eq(1).all()
    assert targets.sum(dim=0).tolist() == pytest.approx([300, 0, 300, 300], rel=0.15)
    assert torch.equal(game.targets_of(labels[7:20], indices[7:20], seed=1), targets[7:20])


def test_names_indices_ranges_and_single_values_mix(written):
    game = written("threats: [{sources: cat, targets: [1-2]}, {sources: [1], targets: [owl, cat]}]").resolve(ANIMALS)
    assert game.name == "mine" and pairs_of(game) == {(0, 1), (0, 2), (1, 3), (1, 0)}


@pytest.mark.parametrize(
    ("text", "classes", "pair"),
    [
        ('threats: [{sources: ["3"], targets: ["7"]}]', FROM_ONE, (2, 6)),
        ("numbers: name\nthreats: [{sources: [3], targets: [7]}]", FROM_ONE, (2, 6)),
        ("numbers: index\nthreats: [{sources: [3], targets: [7]}]", FROM_ONE, (3, 7)),
        ("threats: [{sources: [1002], targets: [1001]}]", ["1001", "1002"], (1, 0)),
        ("threats: [{sources: [0-1], targets: [2-9]}]", ["2-9", "0-1", "10-19"], (1, 0)),
        ("threats: [{sources: [no], targets: [off]}]", ["off", "no"], (1, 0)),
    ],
)
def test_a_class_is_read_as_it_was_meant(written, text, classes, pair):
    assert pairs_of(written(text).resolve(classes)) == {pair}


@pytest.mark.parametrize(
    ("text", "classes", "cause"),
    [
        ("threats: [{sources: [cat], targets: [dgo]}]", ANIMALS, "no class is called 'dgo'; did you mean 'dog'"),
        ("threats: [{sources: [0], targets: [4]}]", ANIMALS, "no class 4; the indices run from 0 to 3"),
        ("threats: [{sources: [0], targets: [-1]}]", ANIMALS, "no class -1"),
        ("threats: [{sources: [0], targets: [1-999999999999]}]", ANIMALS, "no class 4"),
        ("threats: [{sources: [0], targets: [3-1]}]", ANIMALS, "runs backwards"),
        ("threats: [{sources: [cat, dog], targets: [1]}]", ANIMALS, "'dog' is among its own targets"),
        ("threats: [{sources: [3], targets: [7]}]", FROM_ONE, "write \"3\" in quotes.*'numbers: index'"),
        ("threats: [{sources: [02], targets: [03]}]", ["01", "02", "03", "04"], 'write "02" in quotes'),
        ("threats: [{sources: [crane], targets: [2]}]", ["crane", "crane", "owl"], "both called 'crane'"),
        ("threats: [{sources: [true], targets: [2]}]", ANIMALS, "in quotes"),
        ("threats: [{sources: [], targets: [2]}]", ANIMALS, "sources"),
        ("threats: [{source: [0], targets: [2]}]", ANIMALS, "did you mean '.*sources'"),
        ("name: empty", ANIMALS, "no threats"),
        ("name: untargeted", ["cat"], "cannot be won"),
        ("threats: [{sources: [0], targets: [1-3]}]\nteam: {need: 2}", ANIMALS, "cannot be won.*only 1"),
        ("threats: [{sources: [0], targets: [1-3]}]\nteam: {need: 4, reuse: true}", ANIMALS, "cannot be won.*only 3"),
        ("threats: [{sources: [0], targets: [1]}]\nteam: {need: 1, must_include: owl}", ANIMALS, "nobody's target"),
        (
            "threats: [{sources: [0, 1], targets: [3]}, {sources: [2], targets: [3-5]}]\nteam: {need: 3}",
            numerals(6),
            "cannot be won.*only 2",
        ),
    ],
)
def test_a_bad_scenario_is_refused_in_one_line_with_the_cause(written, text, classes, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        written(text).resolve(classes)
    assert "mine" in str(refusal.value) or "untargeted" in text
    assert "\n" not in str(refusal.value)


def test_an_unknown_name_or_file_is_refused():
    with pytest.raises(InputError, match="did you mean 'exam'"):
        load_scenario("exma")
    with pytest.raises(InputError, match=r"cannot read absent\.yaml"):
        load_scenario("absent.yaml")


def test_a_source_needs_a_test_image_except_in_the_ordinary_games(written):
    game = written("threats: [{sources: [cat, dog], targets: [owl]}]").resolve(ANIMALS)
    game.check(torch.tensor([0, 1]))
    with pytest.raises(InputError, match="source 'dog' has no test image"):
        game.check(torch.tensor([0, 3]))
    load_scenario("untargeted").resolve(ANIMALS).check(torch.tensor([0]))


def test_loading_a_scenario_does_not_import_torch():
    code = "import sys, robustlit.scenario as s; s.builtin_scenarios(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
