"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tideturn.agents.monitoring.metrics import METRICS
from tideturn.cli.main import app
from tideturn.config import load_broker, load_config
from tideturn.errors import REJECTION_CODES

ROOT = Path(__file__).parents[1]
PAGES = {
    str(p.relative_to(ROOT)): p.read_text()
    for p in [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/**/*.md")]
}


def blocks(language):
    found = {page: re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for page, text in sorted(PAGES.items())}
    return [pytest.param(each, id=page) for page, each in found.items() if each]


@pytest.mark.parametrize("examples", blocks("python"))
def test_python_examples_run(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})


@pytest.mark.parametrize("examples", blocks("toml"))
def test_configs_load(examples, tmp_path):
    for example in examples:
        (tmp_path / "secret").write_text("a password")
        (path := tmp_path / "c.toml").write_text(example.replace("/run/secrets/kafka", str(tmp_path / "secret")))
        assert load_config(path) if "[pipelines" in example else load_broker(path, None).security.mechanism


def test_the_readmes_commands_with_no_broker_run(tmp_path):
    (script,) = [
        block for block in re.findall(r"```sh\n(.*?)```", PAGES["README.md"], re.DOTALL) if "evaluate" in block
    ]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shown = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True)
    assert "accuracy" in shown and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"(?:^|`)tideturn ([a-z][^`\n#>]*)", PAGES[page], re.MULTILINE):
        name, *words = shlex.split(line.replace("[", "").replace("]", ""))
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else [""]
        assert heading in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], heading


def test_every_metric_and_rejection_is_listed():
    assert [name for name in METRICS if f"`{name}" not in PAGES["docs/monitoring.md"]] == []
    assert [code for code in REJECTION_CODES if f"`{code}`" not in PAGES["docs/messages.md"]] == []
