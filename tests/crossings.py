"""Every pair of two lists of cases, of which `make test` needs only some."""

import itertools

import pytest


def crossed(rows, columns):
    """Parameters for each (row, column). Those on a diagonal meet every row and column, and the rest are exhaustive."""
    rows = list(rows)
    columns = list(columns)
    diagonal = {(step % len(rows), step % len(columns)) for step in range(max(len(rows), len(columns)))}
    return [
        pytest.param(rows[row], columns[column], marks=() if (row, column) in diagonal else pytest.mark.exhaustive)
        for row, column in itertools.product(range(len(rows)), range(len(columns)))
    ]


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)
