"""A user's text is drawn as it is, whatever it holds."""

import pytest

from moekit.cli.pictures import drawable
from moekit.cli.report.routing import write_routing_report
from moekit.cli.report.training import write_report
from moekit.io.figures import Figures
from moekit.io.routing_log import Record, RoutingLog
from moekit.io.run_folder import append_metrics

pytestmark = pytest.mark.any_version

NAMES = ["$a_$", "层\t1\n", "long" * 200]


def _trained(folder):
    append_metrics(folder, {"step": 1, "loss": 2, "tokens_per_expert": {name: [0, 5] for name in NAMES}})
    return write_report(folder)


def _watched(folder):
    RoutingLog(folder).append(Record(1, 1, dict.fromkeys(NAMES, Figures(max_expert_load=2.0))))
    return write_routing_report(folder)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("report", [_trained, _watched])
def test_odd_names_of_layers_and_folders(tmp_path, report):
    folder = tmp_path / "实验 $b^$ 🙂"
    folder.mkdir()
    assert "$a_$" in "".join(report(folder))
    assert (folder / "report.png").stat().st_size


def test_only_what_the_font_lacks_is_escaped():
    assert drawable("é×Ж 层\n\udcff") == r"é×Ж \u5c42\n\udcff"
    assert drawable("decoder.layers.12", 11) == "deco...s.12"
