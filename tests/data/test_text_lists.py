import pytest

from adllie_arch.errors import UserError
from adllie_model.data.pairing import find_split
from adllie_model.data.text_lists import read_image_names
from tests.data.helpers import run_lmdb_command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_are_read(tmp_path, pairs, encoding):
    run_lmdb_command(pairs, "-o", tmp_path)
    lines = (meta_info := tmp_path / "gt.lmdb/meta_info.txt").read_text().splitlines()
    meta_info.write_bytes("\r\n".join([*lines, ""]).encode(encoding))
    (tmp_path / "list.txt").write_bytes("\r\n".join(lines[:2]).encode(encoding))
    images = find_split(tmp_path / "lq.lmdb", tmp_path / "gt.lmdb", None, meta_info_file=str(tmp_path / "list.txt"))
    assert [pair.name for pair in images.pairs] == [line.partition(".")[0] for line in lines[:2]]


def test_legacy_encoding_is_named(tmp_path):
    (tmp_path / "list.txt").write_text("café.png\n", encoding="cp1252")
    with pytest.raises(UserError, match=r"list\.txt is not encoded in UTF-8"):
        read_image_names(tmp_path / "list.txt")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.png (400,600,3) 1", "a"),
        ("  a.PNG\t0.5 ", "a"),
        ("photo (1).jpg", "photo (1)"),
        ('"night sky.jpeg",3', "night sky"),
        (".\\clip\\a.png", "clip/a"),
        ("10003_00_0.04s (400, 600, 3)", "10003_00_0.04s"),
        ("a.jpg.png", "a.jpg"),
        ("#1.png", "#1"),
        ("# b.png is blurred\n\n,,\n#comment\na.png", "a"),
    ],
)
def test_line_forms(tmp_path, line, expected):
    (tmp_path / "list.txt").write_text(line)
    assert read_image_names(tmp_path / "list.txt") == [expected]
