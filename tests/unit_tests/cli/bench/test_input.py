import pytest
from typer.testing import CliRunner

from moekit.cli import app
from moekit.cli.bench.workloads import PRESETS, make_workload
from moekit.io.messages import RunError

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("llama", "no preset 'llama'"),
        ("--only moekit,scatter", "no contender 'scatter'"),
        ("--tokens 0", "--tokens is 0"),
        ("--ep -1", "--ep is -1"),
        ("--seconds nan", "--seconds is nan"),
        ("mixtral -k 9", "--top-k 9 is more than its 8 experts"),
        ("mixtral --ep 3", "--ep 3 does not divide its 8 experts"),
        ("deepseek-v3 -E 12", "--experts 12 is not divisible by its 8 groups"),
        ("olmoe --limit-devices 2", "--limit-devices 2 must be from 1 to --ep 1"),
        ("olmoe --ep 2 --limit-devices 0", "--limit-devices 0 must be from 1 to --ep 2"),
        ("olmoe --ep 0", "--ep is 0"),
        ("-T 8 -H 16 -F 16 -E 4", "give all of -T, -H, -F, -E and -k"),
        ("olmoe -E 8 --ep 4 --limit-devices 2", "--top-k must be from 2 to 4, and is 8"),
        ("olmoe -E 4096 --ep 4096 --device cuda", "needs a GPU for each of 4096"),
        ("olmoe --device cpu --graphs", "--graphs needs a GPU"),
        ("olmoe -T 1000000000000", "olmoe needs at least"),
        ("-T 1000000000000", "mixtral needs at least"),
        ("--json absent/out.json", "there is no folder absent"),
        ("--json .", "it is a folder"),
        ("--chart out.svg", "should end in .png"),
        ("--json out.png --chart out.png", "the same file"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = CliRunner().invoke(app, ["bench", *flags.split()])
    assert isinstance(outcome.exception, RunError)
    assert message in str(outcome.exception)
    assert not outcome.output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_keeps_its_proportions_on_a_cpu(name):
    full, small = make_workload(name, "cuda"), make_workload(name, "cpu")
    assert small.expert_size * full.hidden_size == full.expert_size * small.hidden_size
    assert small.least_bytes() < 2**29
