import json

import pytest
from toys import aiayn

from aiayn.errors import UserError
from aiayn.evaluation import evalb

GOLD = "( (S (NP-SBJ (PRP It) (, ,)) (VP (VBZ gives) (PRT (RP up)) (NP (-NONE- *))) (. .)) )"


def test_evalbs_own_sample_gives_its_published_figures(real_data):
    files = {"hypothesis": "sample.tst", "reference": "sample.gld", "rules": "sample.prm"}
    flags = [f"--{flag}={real_data / 'evalb' / name}" for flag, name in files.items()]
    scores = json.loads(aiayn("evaluate", "--task=parsing", "--json", *flags).stdout)
    assert (round(scores["recall"], 2), round(scores["precision"], 2), scores["left_out"]) == (87.76, 90.53, 7)


def test_the_default_rules_are_collins(real_data):
    rules = evalb.read_rules(real_data / "evalb/COLLINS.prm")
    assert rules.deleted == evalb.COLLINS.deleted and rules.same_labels["PRT"] == rules.same_labels["ADVP"]


@pytest.mark.parametrize("wrapper", ["{}", "({})", "(TOP {})", "(ROOT {})", "(S1 {})"])
def test_wrappers_punctuation_traces_function_tags_and_xx_cost_nothing(wrapper):
    tree = wrapper.format("(S (NP (XX It)) (XX ,) (VP (XX gives) (ADVP (XX up)) (XX .)))")
    assert evalb.score_trees([tree], GOLD.replace("(VP", "\n\n(VP").split("\n"))["f1"] == 100


def test_brackets_match_as_multisets_and_total_over_the_corpus():
    doubled = "(S (NP (NP (XX It) (XX ,))) (XX gives) (XX up) (XX .))"
    scores = evalb.score_trees([doubled, "(S (NN a))"], [GOLD, "(S (NN a))"])
    assert (scores["precision"], scores["recall"]) == (100 * 3 / 4, 100 * 3 / 5)


def test_a_blank_or_other_words_are_left_out_and_counted_and_a_missing_tree_is_refused():
    assert evalb.score_trees([GOLD, "", "(())", "(S (XX It))"], [GOLD] * 4)["left_out"] == 3
    with pytest.raises(UserError, match="ours has 1 trees but gold has 2"):
        evalb.score_trees([GOLD], [GOLD] * 2, names=("ours", "gold"))
