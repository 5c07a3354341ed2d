"""A table as people save it gives the clean table's values, or a message that names the cause."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from onnx2jax import InvalidInput
from onnx2jax.cli.tables import Table
from onnx2jax.core import Spec
from onnx2jax.core.values import TEXT
from tests.support import assert_close, graph, normal, reference

VALUES = np.float32([[1.5, -2, 1200.25], [0.125, 4, 13000]])


@pytest.fixture
def matrix(tmp_path):
    def read(content, shape=("N", 3), dtype=np.float32, decimal=None):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return Table(tmp_path / "t.csv", decimal).matrix("x", Spec(np.dtype(dtype), shape))

    return read


SAVED = {
    "clean": "1.5,-2,1200.25\n0.125,4,13000",
    "mark and header": "\ufeffa,b,c\r\n1.5,-2,1200.25\r\n0.125,4,13000\r\n",
    "mark on a number": "\ufeff1.5,-2,1200.25\r0.125,4,13000\r",
    "semicolons": "1,5;-2;1200,25\n0,125;4;13000\n",
    "thousands": "a;b;c\n1,5;\N{MINUS SIGN}2;1.200,25\n0,125;4;13.000\n",
    "spaced thousands": "1,5;-2;1 200,25\n0,125;4;13\xa0000\n",
    "quoted": '"a, cm","b","c"\n"1.5", -2,"1,200.25"\n.125,4.0,"13,000"\n',
    "tabs": "a\tb\tc\n1.5\t-2\t1200.25\n1.25E-01\t4\t13000\n",
    "spaces": "1.5  -2 1200.25\n0.125 4 1.3e+04\n",
    "declared": "sep=^\n1.5^-2^1200.25\n0.125^4^13000\n",
    "titles and gaps": "Sales 2024;;;;\n;;;;\n;a;b;c;\n;1,5;-2;1200,25;\n\n;0,125;4;13000;;\n;;;;\n",
    "title alone": "Sales, by month\n1,5;-2;1200,25\n0,125;4;13000\n",
    "pandas": ",0,1,2\n0,1.5,-2,1200.25\n1,0.125,4,13000\n",
    "years": ",2021,2022,2023\nnorth,1.5,-2,1200.25\nsouth,0.125,4,13000\n",
    "sodium": "RI,Na,Mg\n1.5,-2,1200.25\n0.125,4,13000\n",
    "picked by name": "x_2,id,x_0,x_1\n1200.25,p,1.5,-2\n13000,q,0.125,4\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_as_spreadsheets_save_it(matrix, content):
    np.testing.assert_array_equal(matrix(content), VALUES, strict=True)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("1.5,2x,3\n4,5,6", "'2x' in line 1, column 2 is not a number"),
        ("a,b,c\n\n1,2,3\n4,5%,6", "'5%' in line 4, column 2"),
        ("1,2,3\n4,5,1_0", "'1_0' in line 2"),
        ("1,2,3\n4,5,1e39", "too large for float32"),
        ("1;2;3\n4;5;1.234", "'1.234' in line 2, column 3 .* --decimal"),
        ('1.5,2,"1,234"', "'1,234' .* --decimal"),
        ("1.5;2;3\n4;5;6,5", "'1.5' in line 1.* point, but '6,5' in line 2"),
        ("a,b,c\n1,2,3\n4,5,5,6", "line 3 has 4 cell"),
        ("1,2,3\n4,5", "line 2 has 2 cell"),
        ("a,b,c\n1,2,3\na,b,c\n4,5,6", "line 3 repeats the header"),
        ("0,1,2\n1.5,2,3", "line 1 counts from 0"),
        ("0,1,2\n7,2,3", "line 1 counts from 0"),
        ("2021,2022,2023\n15,25,35", "line 1 counts from 2021"),
        (",a,b,c\np,1,2,3\nq,4,5,7\nTotal,5,7,10", "line 4 says 'Total'"),
        ("a,b,c\n1 kg,2 kg,3 kg\n1,2,3", "'1 kg' in line 2, column 1"),
        ("x0,x1,x2,x3\n1,2,3,4", "4 column"),
        ("1,2,3\n4,5,1e999", "too large for float32"),
        ("a,b,c,label\n1,2,3,0", "4 column.*'label'"),
        ("a,b,c\n", "no row of numbers"),
        ('1,2,3\n4,"5,6\n7,8,9', "line 2 has a stray quote"),
        ("1,2,3\ngröße".encode("cp1252"), "line 2 .* 'CSV UTF-8'"),
        ("1\t2\t3".encode("utf-16"), "'CSV UTF-8'"),
    ],
)
def test_what_is_unclear_is_refused(matrix, content, says):
    with pytest.raises(InvalidInput, match=says):
        matrix(content)


def test_the_decimal_mark_can_be_chosen(matrix):
    assert matrix("1.250;2;3,500", decimal="comma").tolist() == [[1250, 2, 3.5]]
    assert matrix("1.250;2;3,500", decimal="point").tolist() == [[1.25, 2, 3500]]


@pytest.mark.parametrize(
    ("content", "want", "says"),
    [
        ("1,,3\nNA,5,6", [[1, np.nan, 3], [np.nan, 5, 6]], "'' in line 1, column 2 is a missing value"),
        ('a\n1\n""\n3', [[1], [3]], "line 3 of .* is empty"),
        (",a,b\np,1,5\nq,4,2\nSumme,5,7", [[1, 5], [4, 2], [5, 7]], "line 4 of .* is the sum"),
        ("400,450\n1,2", [[400, 450], [1, 2]], "from line 1 on, with no header"),
        ("0,1\n2,3", [[0, 1], [2, 3]], "from line 1 on, with no header"),
        ("b,a\n1,2", [[1, 2]], "'b', 'a'. Check"),
    ],
)
def test_what_may_be_meant_is_read_and_pointed_out(matrix, capsys, content, want, says):
    np.testing.assert_array_equal(matrix(content, ("N", len(want[0]))), want)
    assert re.search(says, capsys.readouterr().err)


def test_a_category_is_no_total(matrix):
    assert matrix("grade,x\nAverage,1\nAverage,5", ("N", 1)).tolist() == [[1], [5]]
    assert matrix("x\ngrand\ntotal", ("N",), TEXT).tolist() == ["grand", "total"]


def test_integers_are_exact(matrix):
    assert matrix(f"{2**53 + 1},3.0,TRUE", dtype=np.int64).tolist() == [[2**53 + 1, 3, 1]]
    for cell in ("", "2.5", "300"):
        with pytest.raises(InvalidInput, match="column 2 is not a whole number"):
            matrix(f"1,{cell},3", dtype=np.uint8)


@pytest.mark.parametrize(
    ("content", "declared", "shape"),
    [
        ("1,2,3,4", ("N",), (4,)),
        ("1\n2\n3\n4", ("N",), (4,)),
        ("1,2,3,4", ("N", 1, 2, 2), (1, 1, 2, 2)),
        ("1,2\n3,4", (1, "T", 2), (1, 2, 2)),
        ("1,2\n3,4", (None, None), (2, 2)),
    ],
)
def test_rows_take_the_shape_of_the_input(matrix, content, declared, shape):
    assert_close(matrix(content, declared), np.float32([1, 2, 3, 4]).reshape(shape))


def test_text_needs_a_header(matrix):
    assert matrix('x\n"a, b"\n007\n', ("N",), TEXT).tolist() == ["a, b", "007"]
    with pytest.raises(InvalidInput, match="needs a header, with 'x'"):
        matrix("review\ngood\nx\nbad\n", ("N", 1), TEXT)


@pytest.mark.parametrize("seed", range(30))
def test_any_dialect_gives_the_values_that_were_written(matrix, tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = normal(rng.integers(1, 5), rng.integers(2, 5), seed=seed) * np.float32(
        10.0 ** rng.integers(-2, 6)
    )
    mark, padding = rng.choice([".", ","]), [""] * rng.integers(3)
    rows = [[f"{x:.12f}".replace(".", mark) for x in row] for row in values]
    rows = [["A title"]] * rng.integers(2) + [list("abcd"[: values.shape[1]])] * rng.integers(2) + rows
    with (tmp_path / "written.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=rng.choice(list(",;\t|")), quoting=int(rng.integers(2)))
        writer.writerows([*row, *padding] for row in rows)
    assert_close(matrix((tmp_path / "written.csv").read_bytes(), ("N", values.shape[1])), values, atol=1e-9)


def test_columns_go_to_the_inputs_of_their_names(cli):
    body = """c = ai.onnx.ml.LabelEncoder<keys_strings=["Köln", "a;b"], values_floats=[1.0, 2.0]>(city)
        f = Cast<to=1>(age) s = Concat<axis=1>(c, f, fare__eur_)
        y = ai.onnx.ml.ZipMap<classlabels_strings=["z", "p", "q"]>(s)"""
    model = graph(body, age="int64[N,1]", fare__eur_="float[N,1]", city="string[N,1]")
    Path("t.csv").write_text('Trips\nid;City;fare (eur);age\n1;Köln ;7,25;22\n2;"a;b";8;38\n', "utf-8-sig")
    cli("run m.onnx t.csv -o y.npz", model)
    feeds = {"age": [[22], [38]], "fare__eur_": np.float32([[7.25], [8]]), "city": [["Köln"], ["a;b"]]}
    with np.load("y.npz") as saved:
        rows = [dict(zip(saved["y.keys"].tolist(), row, strict=True)) for row in saved["y"].tolist()]
    assert [rows] == reference(model, feeds)
    cli("verify m.onnx t.csv")
    Path("t.csv").write_text("age,city\n1,a\n")
    assert "names no column for 'fare__eur_'" in cli("run m.onnx t.csv", code=2).stderr
