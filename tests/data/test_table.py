import pytest

from robustlit.data import as_image_set
from robustlit.errors import InputError

CLEAN = "file,label\nimg/a.png,café\nimg/b.png,dog\nimg/été.png,café\n"
SAVED = {
    "plain": CLEAN.encode(),
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows code page, semicolons": CLEAN.replace(",", ";").encode("cp1252"),
    "Unicode text, tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and blank rows": f"sep=,\nMy labels,\n,\n{CLEAN},\n\n".encode(),
    "backslashes and spaces": CLEAN.replace("/", "\\").replace(",", " , ").encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "other headings": CLEAN.replace("file,label", "Image Path,Class").encode(),
    "ids without folder or suffix": CLEAN.replace("file", "id").replace("img/", "").replace(".png", "").encode(),
    "index column, other order": ",label,x\n0,café,./img/été.png\n1,dog,img/b.png\n2,café,img/a.png\n".encode(),
    "a repeated row": f"{CLEAN}img/b.png,dog\n".encode(),
}


@pytest.fixture
def table(tmp_path, write):
    for level, name in enumerate(("a", "b", "été")):
        write(tmp_path / "img" / f"{name}.png", level)
    return tmp_path / "labels.csv"


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_reads_the_same(table, contents, form):
    table.write_bytes(SAVED[form])
    assert contents(as_image_set(table)) == [("café", 0), ("café", 2), ("dog", 1)]


def test_a_folder_finds_its_table_and_the_table_its_splits(table, contents):
    table.write_text("file,label,split\na.png,10.0,Train\nb.png,2E+00,test\nété.png,10,TEST\n", encoding="utf-8")
    assert contents(as_image_set(table.parent)) == [("2", 1), ("10", 2)]


def test_a_table_of_something_else_leaves_class_folders_alone(table, write):
    write(table.parent / "other" / "a.png")
    table.write_text("class,name\nimg,Pictures\nother,Others\n")
    assert as_image_set(table.parent).classes == ("img", "other")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a header"),
        ("file,label\n", "empty"),
        ("file,label\na.png,x\nb.png,\n", "line 3: b.png has no label"),
        ("file,label\na.png,x\nb.png,#REF!\n", "line 3: b.png has no label"),
        ("file,label\na.png,x\nlost.png,y\n", "line 3: the image 'lost.png' is not in"),
        ("file,label\na.png,cat\nb.png,Cat\n", "line 3: 'Cat' is spelled 'cat' on line 2"),
        ("file,label\na.png,1\nb.png,2\nété.png,about 2\n", "line 4: 'about 2' is the only label"),
        ("file,label\na.png,1\nb.png,-1\n", "line 3: label -1 is out of range"),
        ("file,label\na.png,1\nb.png,0.5\n", "line 3: label 0.5 is out of range"),
        ("file,label\na.png,shark, white\n", "line 2 has too many cells"),
        ("a.png,shark, white\nb.png,dog\n", "needs a header"),
        ("file,label,split\na.png,x,train\nimg/a.png,x,test\n", "line 3: .* another label or split on line 2"),
        ("file,label,split\na.png,x,later\n", "'later' is not train"),
        ("file,split\na.png,train\nb.png,test\n", "no label"),
    ],
)
def test_slips_are_refused_with_their_line(table, text, cause):
    table.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        as_image_set(table)
