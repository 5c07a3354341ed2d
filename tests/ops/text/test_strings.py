import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from tests.ops.ml.nodes import check_node, one_node, strings
from tests.support import assert_matches

texts = st.lists(st.text("ab é-\t\n1ßΣ", max_size=8), min_size=1, max_size=4).map(strings)


def test_string_concat_broadcasts():
    feeds = {"x": strings([["a"], ["é"]]), "z": strings(["", "b"])}
    assert_matches(one_node("StringConcat", feeds, domain=""), feeds)


@given(texts, st.sampled_from([None, "", " ", "-", "ab"]), st.sampled_from([None, 0, 1, 2]))
def test_string_split(x, delimiter, maxsplit):
    check_node("StringSplit", x, 2, domain="", delimiter=delimiter, maxsplit=maxsplit)


@given(texts, st.sampled_from([r"\w+", r"\pL*", r"[[:alpha:] ]+", ".*", r"(?i)A.*$", r"\S+\s?"]))
def test_regex_full_match_follows_re2(x, pattern):
    check_node("RegexFullMatch", x, domain="", pattern=pattern)


def test_a_pattern_that_re2_lacks_is_refused():
    with pytest.raises(onnx2jax.InvalidModel, match="RE2"):
        onnx2jax.compile(one_node("RegexFullMatch", {"x": strings([])}, domain="", pattern="(?=a)"))(["a"])


@pytest.mark.parametrize("words", [["The", "Straße", "ΟΔΟΣ", "the", "É", "İ"], [["the"]]])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("sensitive", [0, 1])
def test_string_normalizer(words, action, sensitive):
    options = {"case_change_action": action, "is_case_sensitive": sensitive, "locale": "C.UTF-8"}
    check_node("StringNormalizer", strings(words), domain="", stopwords=["the", "é"], **options)


@given(
    texts,
    st.sampled_from(
        [{"tokenexp": pattern} for pattern in (r"\w+", "a|ab", r"\b\w\w+\b", "[^ ]+", ".")]
        + [{"separators": patterns} for patterns in ([" "], ["-| -", "b"], [r"\s+"], [""])]
    ),
    st.integers(0, 1),
    st.integers(1, 2),
)
def test_tokenizer(x, rule, mark, shortest):
    by_letter = rule in ({"tokenexp": "."}, {"separators": [""]})
    options = {"mark": mark, "mincharnum": 1 if by_letter else shortest, "pad_value": "#"}
    check_node("Tokenizer", x[:, None], domain="com.microsoft", version=1, **rule, **options)
