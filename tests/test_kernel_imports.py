"""A recording goes stale with any module that its notebook imports, so each must import little."""

import ast
import subprocess
import sys

import nbformat
import pytest

import slowcase_kernels
from slowcase.casebook import catalog

# What each notebook may import beside common/. Two of them race `transform` as a ceiling of their own work.
PARTS = {
    "mi300x_gemm": {"gemm"},
    "pic_sheath": {"plasma", "elementwise"},
    "sgemm_placement": {"gemm"},
    "thrust_transform": {"elementwise"},
    "torch_cat": {"concat", "elementwise"},
    "training_step": {"patching", "concat", "elementwise", "gemm"},
}


def parts_imported_by(lines):
    """Run the lines in a fresh process, and return the parts of slowcase_kernels that they import."""
    script = "\n".join([*lines, "import sys", "print(*sys.modules)"])
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return {name.split(".")[1] for name in modules if name.startswith("slowcase_kernels.")}


def kernel_imports_by_cell(name):
    """Return, for each code cell of a notebook, its statements that import from slowcase_kernels."""
    cells = nbformat.read(catalog.find(name).path, 4).cells
    imports = []
    for cell in cells:
        if cell.cell_type == "code":
            nodes = ast.walk(ast.parse(cell.source))
            lines = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
            imports.append([line for line in lines if "slowcase_kernels" in line])
    return imports


@pytest.mark.parametrize("name", [investigation.name for investigation in catalog.casebook()])
def test_a_notebook_imports_only_the_operations_that_it_runs(name):
    lines = [line for cell in kernel_imports_by_cell(name) for line in cell]
    assert parts_imported_by(lines) == PARTS[name] | {"common"}


def test_the_training_step_imports_no_kernel_before_its_last_cell():
    *earlier, last = kernel_imports_by_cell("training_step")
    assert not any(earlier)
    assert last == ["from slowcase_kernels import patch"]


@pytest.mark.parametrize(("function", "part"), [("cat", "concat"), ("sheath", "plasma")])
def test_without_their_notebooks_ceilings_cat_and_sheath_need_no_other_operation(function, part):
    assert parts_imported_by([f"from slowcase_kernels import {function}"]) == {part, "common"}


def test_the_package_alone_imports_none_of_its_parts():
    assert parts_imported_by(["import slowcase_kernels"]) == set()


def test_an_export_is_looked_up_once():
    for name in slowcase_kernels.__all__:
        function = getattr(slowcase_kernels, name)
        assert function.__name__ == name
        assert vars(slowcase_kernels)[name] is function
    assert not hasattr(slowcase_kernels, "no_such_function")
