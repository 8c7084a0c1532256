"""The option table agrees with rw_options, Python's `init` and docs/settings.md."""

import ast
import math
import re
import subprocess
from collections import namedtuple
from pathlib import Path

import pytest
from support.command import binary

ROOT = Path(__file__).parents[3]
UNITS = {"MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}

Row = namedtuple("Row", "variable type numbers")


@pytest.fixture(scope="module")
def table():
    printed = subprocess.check_output([binary("tests/common/config/print_options")], text=True)
    return {
        name: Row(variable.strip("-"), kind, tuple(map(float, numbers)))
        for name, variable, kind, *numbers in map(str.split, printed.splitlines())
    }


@pytest.fixture(scope="module")
def manual():
    """The rows of the tables whose first column is "Option", each by its headings."""
    text = (ROOT / "docs/settings.md").read_text()
    rows = {}
    for lines in re.findall(r"^\| Option \|.*\n(?:\|.*\n)+", text, re.MULTILINE):
        headings, _, *body = (
            [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines.splitlines()
        )
        rows |= {cells[0]: dict(zip(headings, cells, strict=True)) for cells in body if cells[0]}
    return rows


def test_the_table_has_every_field_of_rw_options_and_the_header_names_each_variable(table):
    header = (ROOT / "common/include/rankwire/options.h").read_text()
    body = header[header.index("typedef struct rw_options {") : header.index("} rw_options;")]
    fields = re.findall(r"(\w+);", re.sub(r"/\*.*?\*/", "", body, flags=re.DOTALL))
    assert set(fields) == {*table, "size", "workers"}
    assert set(re.findall(r"RANKWIRE_\w+", body)) == {row.variable for row in table.values()} - {""}


def definition(module, name):
    tree = ast.parse((ROOT / f"python/rankwire/{module}.py").read_text())
    return next(node for node in tree.body if getattr(node, "name", None) == name)


def test_init_has_a_keyword_of_the_right_type_for_each_option(table):
    signature = definition("_lifecycle", "init").args
    hints = {each.arg: each.annotation for each in signature.args + signature.kwonlyargs}
    settings = definition("_options", "Settings").body
    hints |= {each.target.id: each.annotation for each in settings[1:]}
    hints["join_timeout"] = hints.pop("timeout")
    for other in ["workers", "allow_pickle", "cuda_device"]:
        del hints[other]
    types = {name: ast.unparse(hint).split(" | ")[0] for name, hint in hints.items()}
    assert types == {name: row.type for name, row in table.items()}


def test_the_manual_has_each_option_with_its_variable(table, manual):
    variables = {name: row.variable for name, row in table.items()} | {"workers": ""}
    assert {name: row["Variable"] for name, row in manual.items()} == variables


def number(text):
    amount, _, unit = text.replace(",", "").replace("never", "0").partition(" ")
    return float(amount) * (UNITS[unit] if unit else 1)


def test_the_manual_has_each_numbers_default_and_range(table, manual):
    def documented(row):
        low, _, high = row["Range"].replace("up to", "1 to").partition(" to ")
        return number(row["Default"]), *((number(low), number(high)) if low else (0, math.inf))

    declared = {name: row.numbers for name, row in table.items() if row.numbers}
    assert declared
    assert {name: documented(manual[name]) for name in declared} == declared
