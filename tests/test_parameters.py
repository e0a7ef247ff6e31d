import pytest
from nbformat import v4

from slowcase.casebook import parameters
from slowcase.errors import UsageError
from slowcase.parameters import choose, within


@pytest.mark.parametrize(
    ("default", "text", "value"),
    [
        (True, "false", False),
        (False, " Yes", True),
        (1, "007", 7),
        (1, "1e3", 1000),
        (1, "1_000", 1000),
        (1, "9007199254740993", 2**53 + 1),
        (0.5, "2", 2.0),
        ("a", "007", "007"),
        ("a", "None", "None"),
        ([1], "[1, 2]", [1, 2]),
        ([1], "1e3,2,", [1000, 2]),
        ([1], "[]", []),
        ([1, 0.5], "1.5", [1.5]),
        (["a"], "[int8, no]", ["int8", "no"]),
        (["a"], '["x,y", "007"]', ["x,y", "007"]),
        ((1, 2), "3", (3,)),
        ([[1]], "[[1, 2], [3]]", [[1, 2], [3]]),
        ({"a": 1}, "{'b': 2}", {"b": 2}),
        (None, "3", 3),
        (None, "word", "word"),
    ],
)
def test_values_take_the_defaults_type(default, text, value):
    assert repr(parameters.convert("p", text, default)) == repr(value)


@pytest.mark.parametrize(
    ("default", "text"),
    [
        (1, "1.5"),
        (1, "many"),
        (1, "nan"),
        (1, "inf"),
        (1, "1e999999999"),
        (1.0, "1,5"),
        (True, "2"),
        ([1], "1,x"),
        ({}, "3"),
    ],
)
def test_values_of_another_type_are_refused(default, text):
    with pytest.raises(UsageError, match="The parameter p takes"):
        parameters.convert("p", text, default)


def test_every_form_of_assignment_is_a_parameter():
    source = "%time\na = b = 1 << 20\nc: list[int] = [\n  1,  # one\n]\nd, e = 'x = 1', -2.0\nf = open('x')"
    notebook = v4.new_notebook(cells=[v4.new_code_cell(source, metadata={"tags": ["parameters"]})])
    assert parameters.defaults(notebook) == {
        "a": 2**20,
        "b": 2**20,
        "c": [1],
        "d": "x = 1",
        "e": -2.0,
        "f": None,
    }


def test_choose_reads_papermills_text():
    assert choose("type", "b, a", ["a", "b", "c"]) == ["a", "b"]
    with pytest.raises(UsageError, match="Did you mean 'int8'"):
        choose("type", ["int9"], ["int8"])


@pytest.mark.parametrize("value", [0, 9, 2.5, "4", None, float("nan")])
def test_a_number_out_of_its_range_is_refused_by_name(value):
    within(1, 8, rows=8)
    within(1.0, 8.0, rows=2.5)
    with pytest.raises(UsageError, match=f"rows must be a whole number from 1 to 8, not {value!r}"):
        within(1, 8, columns=1, rows=value)
