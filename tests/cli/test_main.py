import sys

import pytest

import jtp_dist
from jtp_dist.cli.main import COMMANDS
from tests.support import cli, process


def test_every_command_has_help_that_imports_no_torch():
    script = (
        "import sys; from jtp_dist.cli.main import COMMANDS, parser_of\n"
        "for name in COMMANDS: print(parser_of(name).format_help())\n"
        "assert 'torch' not in sys.modules"
    )
    result = process([sys.executable, "-c", script])
    assert result.status == 0, result.stderr
    assert result.stdout.count("usage: jtp-dist") == len(COMMANDS)


def test_version():
    assert cli("--version").stdout == f"jtp-dist {jtp_dist.__version__}\n"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["absent.yaml"], "absent.yaml"),
        (["plan"], "MANIFEST"),
        (["plan", "tags.yaml", "--parts", "0"], "--parts"),
        (["tags.yaml", "--forse"], "--forse"),
        (["stauts", "tags.yaml"], '"status"'),
        (["bench", "stp"], "step"),
    ],
)
def test_a_bad_command_line_gets_one_line_and_one_json_document(words, named):
    result = cli(*words, "--json")
    assert (result.status, result.json["status"]) == (2, 2)
    assert named in result.stderr
    assert len(result.stderr.splitlines()) == 1
