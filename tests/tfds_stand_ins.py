"""Small archives with the names and inner paths of WMT14's, on which TFDS's real builder runs with no network."""

import gzip
import hashlib
import io
import os
import tarfile
from pathlib import Path

# For each training corpus: its archive, its path inside, and the real text that stands in for it.
TRAIN = {
    "de": [
        ("training-parallel-europarl-v7.tgz", "training/europarl-v7.de-en.{}", "europarl-ende/train"),
        ("training-parallel-commoncrawl.tgz", "commoncrawl.de-en.{}", "newstest-ende/newstest2009"),
        ("training-parallel-nc-v9.tgz", "training/news-commentary-v9.de-en.{}", "newstest-ende/newstest2008"),
    ],
    "fr": [
        ("training-parallel-europarl-v7.tgz", "training/europarl-v7.fr-en.{}", "europarl-enfr/train"),
        ("training-parallel-commoncrawl.tgz", "commoncrawl.fr-en.{}", "newstest-enfr/newstest2009"),
        ("training-parallel-nc-v9.tgz", "training/news-commentary-v9.fr-en.{}", "newstest-enfr/newstest2008"),
        ("training-parallel-un.tgz", "un/undoc.2000.fr-en.{}", "newstest-enfr/newstest2010"),
        ("training-giga-fren.tar", "giga-fren.release2.fixed.{}.gz", "giga-enfr/train"),
    ],
}
ADDRESSES = {
    "training-parallel-europarl-v7.tgz": "http://www.statmt.org/wmt13",
    "training-parallel-commoncrawl.tgz": "http://www.statmt.org/wmt13",
    "training-parallel-nc-v9.tgz": "http://www.statmt.org/wmt14",
    "training-parallel-un.tgz": "http://www.statmt.org/wmt13",
    "training-giga-fren.tar": "http://www.statmt.org/wmt10",
    "dev.tgz": "http://data.statmt.org/wmt19/translation-task",
}

# Python runs this at start-up. It acts only in the export process, which is otherwise the product's own.
SITECUSTOMIZE = """
import os
import sys

if "aiayn.data.tfds_export" in sys.orig_argv:
    def refuse_the_network(event, args):
        if event in ("socket.connect", "socket.getaddrinfo"):
            os.write(2, f"the export tried to reach the network: {args}".encode())
            os._exit(99)

    sys.addaudithook(refuse_the_network)
    os.environ["EPATH_USE_TF"] = "0"  # TensorFlow's own client for gs:// would get past the hook

    from tensorflow_datasets.core.download import checksums, downloader
    from tensorflow_datasets.core.utils import gcs_utils
    from tensorflow_datasets.translate import wmt14

    def refuse_to_download(self, url, *args, **kwargs):
        raise ConnectionError(f"no network to fetch {url}")

    gcs_utils._is_gcs_disabled = True
    downloader._Downloader.download = refuse_to_download
    wmt14.Wmt14Translate.url_infos = checksums.load_url_infos(os.path.join(os.path.dirname(__file__), "checksums.tsv"))
"""


def wmt14_environment(folder: Path, real_data: Path) -> dict[str, str]:
    """Fills `folder`, and returns the environment variables under which `tfds:wmt14_translate/...` reads from it.

    The archives for de-en and fr-en are left unprepared, so that the product's own preparation runs.
    """
    environment = offline_environment(folder)
    manual = Path(environment["TFDS_DATA_DIR"], "downloads/manual")
    manual.mkdir(parents=True, exist_ok=True)
    sums = []
    for name, address in ADDRESSES.items():
        with tarfile.open(manual / name, "w:gz" if name.endswith(".tgz") else "w") as archive:
            for inner, origin in ((inner, origin) for within, inner, origin in _members() if within == name):
                data = (real_data / f"{origin}.gz").read_bytes()
                data = data if inner.endswith(".gz") else gzip.decompress(data)
                member = tarfile.TarInfo(inner)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        data = (manual / name).read_bytes()
        sums.append(f"{address}/{name}\t{len(data)}\t{hashlib.sha256(data).hexdigest()}\t{name}\n")
    (folder / "site/checksums.tsv").write_text("".join(sums))
    return environment


def offline_environment(folder: Path) -> dict[str, str]:
    """The environment variables for an empty TFDS folder, from which the export cannot reach the network."""
    site = folder.resolve() / "site"
    site.mkdir(parents=True, exist_ok=True)
    (site / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (site / "checksums.tsv").touch()
    python_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"TFDS_DATA_DIR": str(folder.resolve() / "tensorflow_datasets"), "PYTHONPATH": python_path}


def _members():
    for foreign, corpora in TRAIN.items():
        for language, role in ((foreign, "src"), ("en", "ref")):
            for archive, inner, origin in corpora:
                yield archive, inner.format(language), f"{origin}.{language}"
            sgml = f"newstest2014-{foreign}en-{role}.{language}.sgm"
            yield "dev.tgz", f"dev/{sgml}", f"wmt14-sgm/{sgml}"
    for language, folder in (("de", "newstest-ende"), ("fr", "newstest-enfr"), ("en", "newstest-ende")):
        yield "dev.tgz", f"dev/newstest2013.{language}", f"{folder}/newstest2013.{language}"
