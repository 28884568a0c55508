"""Seeing that a test of lending has lent anything."""

from unittest.mock import patch

from moekit.token_dispatcher.loans import Loans


def watching_loans():
    """A context whose value records each call of the experts that has loans."""
    return patch.object(Loans, "compute", autospec=True, side_effect=Loans.compute)
