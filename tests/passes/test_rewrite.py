import pytest

from tests.support import check, normal


@pytest.mark.parametrize(
    "rest", ["s = Add(p, p) w = Softmax(s) y = MatMul(w, x)", "w = Softmax(p) y = MatMul(w, w)"]
)
def test_a_matched_node_stays_if_the_replacement_reads_it(rest):
    check(f"t = Transpose(x) p = MatMul(x, t) {rest}", {"x": normal(5, 3)})
