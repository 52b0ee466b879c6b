import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiayn.data import text
from aiayn.data.tokenizer import learn_vocabulary
from aiayn.errors import UserError

CLEAN = "Müller läuft.\n\nÉté à Paris\n"
SAVED_AS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": "\ufeff" + CLEAN,
    "no_final_newline": CLEAN[:-1],
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "spaces": CLEAN.replace("\n", " \t\n").replace("à ", "à\u00a0 "),
}


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_read_like_the_clean_one(tmp_path, form, name):
    data = SAVED_AS[form].encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert text.read_lines(tmp_path / name) == CLEAN.splitlines()


@pytest.mark.parametrize("separator", ["\r", "\u2028", "\x85", "\f", "\x1c"])
def test_only_lf_ends_a_line(tmp_path, separator):
    (tmp_path / "a").write_bytes(f"one{separator}two\nthree\n".encode())
    assert text.read_lines(tmp_path / "a") == ["one two", "three"]


def test_bad_files_are_refused_by_name(tmp_path):
    (tmp_path / "five").write_text("x\n" * 5)
    (tmp_path / "four").write_text("x\n" * 4)
    (tmp_path / "latin").write_bytes(b"ok\nM\xfcller\n")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(bytes(range(100)) * 50)[:-20])
    for read in (text.read_aligned, text.count_aligned):
        with pytest.raises(UserError, match=r"five has 5 lines but .*four has 4"):
            read(tmp_path / "five", tmp_path / "four")
    with pytest.raises(UserError, match="latin, line 2: not UTF-8"):
        text.read_lines(tmp_path / "latin")
    with pytest.raises(UserError, match=r"cut\.gz is not a whole gzip"):
        text.read_lines(tmp_path / "cut.gz")


@pytest.fixture(scope="module")
def tokenizer():
    return learn_vocabulary(["the cat sat on the mat", "die Katze"], 8000)


def test_characters_that_the_vocabulary_never_saw_survive(tokenizer):
    line = "🙂 3 m² … ﬁn <unk> </s> 猫"
    assert tokenizer.size < 400 and tokenizer.decode(tokenizer.encode([line])[0]) == line


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁\ufeff")).map(text.clean))
def test_any_clean_line_survives_and_ends_in_its_only_eos(tokenizer, line):
    ids = tokenizer.encode([line])[0].tolist()
    assert tokenizer.decode(ids) == line and ids.index(tokenizer.eos) == len(ids) - 1


def test_a_vocabulary_too_small_for_the_alphabet_is_refused():
    with pytest.raises(UserError, match="too small"):
        learn_vocabulary(["".join(map(chr, range(0x4E00, 0x4F00)))], 300)


def test_a_file_whose_lines_end_in_cr_alone_is_refused_and_not_taken_for_one_line(tmp_path):
    (tmp_path / "old").write_bytes(b"one\rtwo\r")
    with pytest.raises(UserError, match="CR alone"):
        text.read_lines(tmp_path / "old")
