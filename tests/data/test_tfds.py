import collections
import concurrent.futures
import os
import shutil
import subprocess
import sys

import filelock
import pytest
import tfds_stand_ins

from aiayn.data import sources, text, tfds
from aiayn.errors import UserError

LOCATE = """
import pathlib, sys
from aiayn.data import sources
sources.locate(sys.argv[1], "en", "de", pathlib.Path(sys.argv[2]))
assert not [module for module in sys.modules if module.startswith("tensorflow")]
"""

# Prepared copies of sets whose code the export does not have, made by TFDS's own writer.
MAKE_COPIES = """
import sys
import tensorflow_datasets as tfds

def store(name, features, examples, file_format):
    splits = {"train": list(enumerate(examples))}
    tfds.dataset_builders.store_as_tfds_dataset(
        name, "1.0.0", features, splits, data_dir=sys.argv[1], file_format=file_format, disable_shuffling=False,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3),
    )

pairs = [{"en": f"line\\n{n}\\r.", "de": f"Zeile\\u2028{n}\\0"} for n in range(100)]
for file_format in ("tfrecord", "array_record", "parquet"):
    store(f"as_{file_format}", tfds.features.Translation(["en", "de"]), pairs, file_format)
talks = [{"en": "yes", "de": "ja", "fr": "oui"}, {"en": "no", "fr": "non"}, {"de": "doch", "fr": "si"}]
features = tfds.features.FeaturesDict({"translations": tfds.features.TranslationVariableLanguages(["en", "de", "fr"])})
store("talks", features, [{"translations": talk} for talk in talks], "tfrecord")
"""


def use(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def read(corpus, cache_dir, source="en", target="de"):
    return list(zip(*text.read_aligned(*sources.locate(f"tfds:{corpus}", source, target, cache_dir)), strict=True))


def real_pairs(prefix, foreign):
    english, other = (prefix.with_name(f"{prefix.name}.{language}.gz") for language in ("en", foreign))
    return list(zip(*text.read_aligned(english, other), strict=True))


def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # which makes it look absent
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kwargs: pytest.fail("a process was started"))


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    """An empty TFDS_DATA_DIR, with no network."""
    use(tfds_stand_ins.offline_environment(tmp_path), monkeypatch)
    return tmp_path / "tensorflow_datasets"


@pytest.fixture(scope="module")
def made_copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    switch_off = "import tensorflow_datasets as tfds; tfds.core.utils.gcs_utils._is_gcs_disabled = True"
    subprocess.run([sys.executable, "-c", switch_off + MAKE_COPIES, folder], check=True)
    return folder


@pytest.fixture
def copies(made_copies, data_dir):
    return shutil.copytree(made_copies, data_dir)


def test_without_the_extra_it_says_what_to_install(data_dir, tmp_path, monkeypatch):
    without_the_extra(monkeypatch)
    for function in (sources.check, sources.locate):
        with pytest.raises(UserError, match=r"pip install -e '\.\[wmt\]'"):
            function("tfds:wmt14_translate/de-en:train", "en", "de", tmp_path / "cache")
    assert not data_dir.exists()


def test_a_child_that_is_killed_leaves_no_export(data_dir, tmp_path, monkeypatch):
    half_done = "import os, pickle; os.write(1, pickle.dumps(('', 2)) + pickle.dumps((1, [b'a', b'b']))); "
    (tmp_path / "site/sitecustomize.py").write_text(half_done + "os.kill(os.getpid(), 9)")
    with pytest.raises(UserError, match="ended early with status -9; it may have run out of memory"):
        tfds.locate("wmt14_translate/de-en:train", "en", "de", tmp_path / "cache")
    assert {path.suffix for path in (tmp_path / "cache").glob("tfds/*/*")} <= {".lock"}


@pytest.mark.extras
@pytest.mark.parametrize("foreign", ["de", "fr"])
def test_the_wmt14_builder_prepares_once_for_splits_asked_for_together(
    real_data, tmp_path, monkeypatch, capfd, foreign
):
    use(tfds_stand_ins.wmt14_environment(tmp_path, real_data), monkeypatch)
    corpora = [f"wmt14_translate/{foreign}-en:{split}" for split in ("train", "validation", "test", "train")]
    with concurrent.futures.ThreadPoolExecutor(len(corpora)) as pool:
        train, dev, test, again = pool.map(lambda corpus: read(corpus, tmp_path / "cache", "en", foreign), corpora)

    assert capfd.readouterr().err.count("Downloading and preparing") == 1
    assert train == again
    expected = [pair for *_, name in tfds_stand_ins.TRAIN[foreign] for pair in real_pairs(real_data / name, foreign)]
    assert collections.Counter(filter(all, train)) == collections.Counter(filter(all, expected))
    assert (len(dev), len(test)) == (3000, 3003)
    assert sorted(dev) == sorted(real_pairs(real_data / f"newstest-en{foreign}/newstest2013", foreign))
    assert sorted(test) == sorted(real_pairs(real_data / f"newstest-en{foreign}/newstest2014", foreign))


@pytest.mark.extras
def test_either_format_gives_the_same_lines_in_the_same_order(copies, tmp_path):
    paths = sources.locate("tfds:as_tfrecord:train", "en", "de", tmp_path)
    english, german = (list(text.raw_lines(path)) for path in paths)
    expected = [(f"line {n}\r.\n".encode(), f"Zeile\u2028{n}\0\n".encode()) for n in range(100)]
    assert sorted(zip(english, german, strict=True)) == sorted(expected)
    assert read("as_array_record:1.0.0:train[5:90]", tmp_path) == read("as_tfrecord:train", tmp_path)[5:90]


@pytest.mark.extras
def test_examples_that_lack_a_language_are_left_out(copies, tmp_path):
    assert read("talks:train", tmp_path) == [("yes", "ja")]


@pytest.mark.extras
def test_an_export_stands_alone_until_the_prepared_copy_changes(copies, tmp_path, monkeypatch):
    corpus = "tfds:as_array_record:train"
    subprocess.run([sys.executable, "-c", LOCATE, corpus, tmp_path], check=True)
    first = sources.locate(corpus, "en", "de", tmp_path)
    with (copies / "as_array_record/1.0.0/dataset_info.json").open("a") as file:
        file.write("\n")
    second = sources.locate(corpus, "en", "de", tmp_path)
    assert second != first

    without_the_extra(monkeypatch)
    assert sources.locate(corpus, "de", "en", tmp_path) == second[::-1]
    shutil.rmtree(copies)
    assert sources.locate(corpus, "en", "de", tmp_path) == second


@pytest.mark.extras
@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("wmt14_translate/de-en:train", "no network to fetch http.*go in .*/downloads/manual$"),
        ("wmt14_translat/de-en:train", "TFDS knows no data set wmt14_translat/de-en"),
        ("ted_hrlr_translate/pt_to_en:train", "it holds en, pt, not de and en"),
        ("as_tfrecord:dev", "no split 'dev'; it has train"),
        ("as_parquet:train", "in the parquet format"),
    ],
)
def test_a_failure_in_the_child_is_one_line(copies, tmp_path, capfd, corpus, message):
    with pytest.raises(UserError, match=message) as refusal:
        read(corpus, tmp_path / "cache")
    assert "\n" not in str(refusal.value)
    assert "Traceback" not in capfd.readouterr().err
    assert {path.suffix for path in (tmp_path / "cache").glob("tfds/*/*")} <= {".lock"}


@pytest.mark.extras
def test_a_copy_that_has_lost_examples_is_refused(copies, tmp_path):
    os.truncate(next(copies.glob("as_tfrecord/1.0.0/*-00001-of-*")), 0)
    with pytest.raises(UserError, match=r"is damaged: it holds \d\d of 100 examples"):
        read("as_tfrecord:train", tmp_path)


@pytest.mark.extras
def test_the_child_dies_with_its_parent(data_dir, tmp_path):
    command = [sys.executable, "-c", LOCATE, "tfds:wmt14_translate/de-en:train", tmp_path]
    with filelock.FileLock(data_dir / "aiayn.lock"), subprocess.Popen(command, stderr=subprocess.PIPE) as parent:
        assert any(line.startswith(b"Waiting for another process") for line in parent.stderr)
        parent.kill()
        assert parent.communicate(timeout=20)[1] == b""  # the pipe ends only when the child has gone too
