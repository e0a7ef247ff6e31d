"""Writing small notebooks, starting the command on them, and reading what it leaves."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup
from jupyter_client.manager import run_kernel
from nbformat import v4


def notebook(name, *cells, parameters="size = 1"):
    """Write a notebook with a title, a parameters cell and these code cells, and return its file's name."""
    first = [
        v4.new_markdown_cell(f"# About {name}"),
        v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}),
    ]
    nbformat.write(v4.new_notebook(cells=first + [v4.new_code_cell(cell) for cell in cells]), f"{name}.ipynb")
    return f"{name}.ipynb"


def page(name, folder="reports"):
    """Return a page as a reader sees it, without the folded code."""
    with open(f"{folder}/{name}.html") as file:
        soup = BeautifulSoup(file, "html.parser")
    for code in soup.select("details.code"):
        code.decompose()
    return soup.main


def rows(table):
    """Return an HTML table's rows, each as a dict by heading."""
    head, *body = ([cell.get_text() for cell in row.find_all(["th", "td"])] for row in table.find_all("tr"))
    return [dict(zip(head, row, strict=True)) for row in body]


@contextmanager
def at_the_keyboard(folder):
    """Yield a function that runs code as JupyterLab does, and returns what it shows."""
    with run_kernel(cwd=str(folder)) as client:

        def run(code):
            messages = []
            client.execute_interactive(code, allow_stdin=True, output_hook=messages.append, timeout=300)
            kinds = ("display_data", "update_display_data", "execute_result", "stream", "error")
            shown = [message["content"] for message in messages if message["msg_type"] in kinds]
            return [content.get("data", content) for content in shown]

        yield run


def lines(name):
    """Return a file's lines, or none if it is missing."""
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def start(*arguments, **options):
    """Start the slowcase command, and return its process."""
    return subprocess.Popen([sys.executable, "-m", "slowcase", *arguments], text=True, **options)


def wait_until(condition, seconds=120):
    """Wait for a condition to hold, and fail if it takes too long."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
