"""The programs that the stack's tests need beside Kafka. CI installs them; elsewhere a test without one is skipped."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "grafana/dashboards").glob("*.json")}


def program(name):
    if not (found := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def run(name, *arguments, **options):
    finished = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def mounted(service):
    """The repository's files, by where a service sees them."""
    pairs = (volume.split(":")[:2] for volume in COMPOSE["services"][service]["volumes"])
    return {inside: ROOT / outside for outside, inside in pairs if outside.startswith("./")}
