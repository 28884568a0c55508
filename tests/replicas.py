"""Seeing that a test of expert replicas has made any."""

from unittest.mock import patch

from moekit.moe.replicas import Replicas


def watching_replicas():
    """A context whose value records each call of the experts that has replicas."""
    return patch.object(Replicas, "run", autospec=True, side_effect=Replicas.run)
