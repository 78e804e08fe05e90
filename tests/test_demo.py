import io
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from rich.console import Console

from meshpar.demo import data
from meshpar.demo.cli import default_sizes, main
from meshpar.demo.model import CONTEXT
from meshpar.demo.train import Mismatch, checked_step


@pytest.fixture(autouse=True)
def running_jax():
    """Once JAX has started, the demo cannot change the number of devices that other tests see."""
    jax.devices()


def assert_trained(output):
    assert "First step matches one device" in output
    first, last = map(float, re.search(r"Loss went from (\S+) to (\S+)", output).groups())
    assert last < first - 1
    assert output.partition("Sample:")[2].strip()


def test_trains_from_the_command_line():
    command = [sys.executable, "-m", "meshpar.demo", "--steps", "20"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "dp=4,tp=2 (8 x simulated CPU)" in done.stdout
    assert_trained(done.stdout)


@pytest.mark.parametrize(
    ("mesh", "text"), [("dp=3", bytes(range(256))), ("tp=8", b"\xff" * (CONTEXT + 1))], ids=["dp", "tp"]
)
def test_trains_on_any_bytes_with_either_axis(mesh, text, tmp_path, capsys):
    (tmp_path / "text").write_bytes(text)
    main(["--steps", "10", "--mesh", mesh, "--text", str(tmp_path / "text")])
    assert_trained(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "expected a whole number from 1"),
        ("--steps many", "expected a whole number from 1"),
        ("--mesh 2x4", "such as dp=2,tp=4"),
        ("--mesh dp=0", "positive sizes"),
        ("--mesh pp=2", "unknown axis 'pp'; the demo has dp and tp"),
        ("--mesh dp=2,dp=2", "given twice"),
        ("--mesh tp=3", "does not divide the model's 8 attention heads"),
        ("--mesh dp=1000", "needs 1000 devices"),
        ("--text missing", "cannot read 'missing': No such file"),
        ("--text .", "cannot read '.'"),
        ("--text empty", "'empty' is empty"),
        ("--text short", "too short (5 bytes); training needs at least 33"),
        ("--fast", "unrecognized arguments"),
    ],
)
def test_bad_options_get_one_line(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("hello")
    with pytest.raises(SystemExit) as stopped:
        main(options.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert message in line


@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_a_wrong_first_step_is_caught(error):
    args = (jnp.ones(3), jnp.ones(3), jnp.ones(()))
    with pytest.raises(Mismatch, match="differs from one device"):
        checked_step(lambda p, o, b: (p, o + error, b), lambda *args: args, args, Console(file=io.StringIO()))


def test_default_mesh_uses_every_device():
    assert [default_sizes(n) for n in (1, 2, 5, 8)] == [{"dp": 1}, {"dp": 2}, {"dp": 5}, {"dp": 4, "tp": 2}]


def test_targets_follow_tokens():
    batch = next(data.batches(bytes(range(200)), 4, 16))
    assert batch["tokens"].shape == (4, 16)
    assert (batch["targets"] == batch["tokens"] + 1).all()


def test_samples_are_safe_to_print():
    text = "é\x1b[2J\n".encode() + b"\xff"
    assert data.printable(text, "utf-8") == "é?[2J\n\ufffd"
    assert data.printable(text, "ascii") == "??[2J\n?"
