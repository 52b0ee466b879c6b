import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiayn.config.schema import DataConfig
from aiayn.data import text, treebank, trees
from aiayn.errors import UserError

AS_SHIPPED = """*x* A header *x*

( (S-TPC=2
    (NP-SBJ-1 (PRP It) (-LRB- -LRB-) )
    (VP (VBZ
         works)
      (NP (NP (-NONE- *T*-1) )))
    (. .) ))
"""
PLAIN = "(TOP (S (NP (PRP It) (-LRB- -LRB-)) (VP (VBZ works)) (. .)))"

nested = st.recursive(
    st.sampled_from(["(DT a)", "(, ,)", "(XX XX)"]),
    lambda inner: st.builds(
        "({} {})".format, st.sampled_from("SNV"), st.lists(inner, min_size=1, max_size=3).map(" ".join)
    ),
)


def read(folder, content, name="x.mrg"):
    (folder / name).write_bytes(content.encode())
    return list(treebank.read([folder / name]))


def there_and_back(tree):
    return trees.delinearise(trees.linearise(tree), tree.words)._replace(tags=tree.tags)


@pytest.mark.parametrize(
    "content",
    [
        AS_SHIPPED,
        "\ufeff" + AS_SHIPPED.replace("\n", "\r\n").replace("  ", "\t").rstrip(),
        PLAIN.replace("TOP", "ROOT").replace(" (", "("),
        PLAIN[5:-1].replace("works", "wor\u200aks\xa0"),
        f"(ROOT {PLAIN})\n( (S (-NONE- *)) )",
    ],
)
def test_a_tree_reads_the_same_however_it_is_shipped(tmp_path, content):
    assert list(map(trees.bracketed, read(tmp_path, content))) == [PLAIN]


def test_linearisation_is_vinyals():
    (tree,) = trees.read_trees([PLAIN], "")
    assert trees.linearise(tree) == "(S (NP XX XX )NP (VP XX )VP XX )S"


@given(st.lists(nested, min_size=1, max_size=3))
def test_any_tree_survives_writing_and_linearisation(children):
    line = f"(TOP {' '.join(children)})"
    (tree,) = trees.read_trees([line], "")
    assert trees.bracketed(tree) == line and there_and_back(tree) == tree


@pytest.mark.parametrize(
    "bad", ["(S (NP (DT a))", "(S (DT a)))", "(S (DT a) b)", "(S (DT a b))", "(S (NP) (DT a))", "text", "(S ((DT a)))"]
)
def test_a_malformed_tree_is_refused_with_its_file_and_line(tmp_path, bad):
    with pytest.raises(UserError, match=r"x\.mrg, line 3: "):
        read(tmp_path, f"{PLAIN}\n\n{bad}\n{PLAIN}\n")


def test_a_corpus_may_be_files_prefixes_folders_and_patterns(tmp_path):
    for name in ("wsj/01/a.mrg", "wsj/02/b.mrg", "wsj/02/.DS_Store", "wsj/03/c.mrg", "d.mrg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"(S (NN {name[-5]}))")
    (tmp_path / "e.ptb.gz").write_bytes(gzip.compress(b"(S (NN e))"))
    config = DataConfig(task="parsing", target="ptb", cache_dir=str(tmp_path / "cache"))
    corpus = ",".join(str(tmp_path / name) for name in ("wsj/0[23]", "d.mrg", "e", "wsj"))
    assert text.read_lines(treebank.locate(corpus, config)[0]) == list("bcdea")
    with pytest.raises(UserError, match="found no treebank at nowhere"):
        treebank.locate(f"{corpus},nowhere", config)


@pytest.mark.extras
@pytest.mark.parametrize(("split", "count"), [("train", 18_951), ("dev", 2780), ("test", 9099)])
def test_every_craft_tree_reads_as_in_nltk_and_survives_linearisation(real_data, split, count):
    from nltk import Tree

    def plain(node):
        if isinstance(node[0], str):
            return "" if node.label() == "-NONE-" else f"({node.label()} {node[0]})"
        children = " ".join(filter(None, map(plain, node)))
        return children and f"({re.split('[-=]', node.label())[0] or 'TOP'} {children})"

    path = real_data / f"craft/{split}.ptb.gz"
    found = list(treebank.read([path]))
    assert len(found) == count and all(there_and_back(tree) == tree for tree in found)
    assert list(map(trees.bracketed, found)) == [plain(Tree.fromstring(x)) for x in trees.lines_of(path) if x]
