import re
import sys

import pytest

import jtp_dist
from jtp_dist.cli.main import COMMANDS
from tests.support import FIXTURES, cli, command, process


def test_every_command_has_help_that_imports_no_torch():
    script = (
        "import sys; from jtp_dist.cli.main import COMMANDS, parser_of\n"
        "for name in COMMANDS: print(parser_of(name).format_help())\n"
        "assert 'torch' not in sys.modules"
    )
    result = process([sys.executable, "-c", script])
    assert result.status == 0, result.stderr
    assert result.stdout.count("usage: jtp-dist") == len(COMMANDS)


def test_help_lists_every_command_with_the_everyday_ones_first():
    overview = cli("help")
    assert (overview.status, overview.stdout) == (0, cli("--help").stdout)
    listed = re.findall(r"^  ([a-z-]+) +[A-Z]", overview.stdout, re.MULTILINE)
    assert listed == list(COMMANDS)
    assert listed[:4] == ["init", "plan", "run", "predict"]


def test_help_takes_a_command():
    assert "--positive" in process(command("help", "predict")).stdout
    assert 'did you mean "predict"' in cli("help", "predcit").stderr


def test_a_manifest_without_its_suffix_is_suggested(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tags.yaml").touch()
    assert 'did you mean "tags.yaml"' in cli("tags").stderr


def test_version():
    assert cli("--version").stdout == f"jtp-dist {jtp_dist.__version__}\n"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["absent.yaml"], "absent.yaml"),
        (["plan"], "MANIFEST"),
        (["plan", "tags.yaml", "--parts", "0"], "--parts"),
        (["tags.yaml", "--forse"], 'does not take --forse; did you mean "--force"?'),
        (["plan", "tags.yaml", "--work=elsewhere"], 'did you mean "--workspace"?'),
        (["status", "tags.yaml", "--zzz"], "does not take --zzz. See jtp-dist status --help"),
        (["version"], '"--version"'),
        (["make_base"], '"make-base"'),
        (["zzz"], "neither a manifest nor a command. See jtp-dist --help"),
        (["tags.yaml", "status"], "jtp-dist status tags.yaml"),
        ([FIXTURES], f"jtp-dist init {FIXTURES} > tags.yaml"),
        (["plan", FIXTURES], "jtp-dist init"),
        (["predict", FIXTURES, "a.png"], "jtp-dist init"),
        (["predict", "a.png", "tags.yaml"], "jtp-dist predict tags.yaml a.png"),
        (["export", "--merged", "shared", "tags.yaml"], "jtp-dist export --merged tags.yaml shared"),
        (["train", "tags.yaml"], "--plan"),
        (["stauts", "tags.yaml"], '"status"'),
        (["bench", "stp"], "step"),
    ],
)
def test_a_bad_command_line_gets_one_line_and_one_json_document(words, named):
    result = cli(*words, "--json")
    assert (result.status, result.json["status"]) == (2, 2)
    assert named in result.stderr
    assert len(result.stderr.splitlines()) == 1
