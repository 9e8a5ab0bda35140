import copy
import enum
import importlib
import re
import runpy
import sys
import types
import typing

import pytest
import yaml
from grafana_foundation_sdk.models import dashboard, prometheus

from tests.stack.tools import COMPOSE, DASHBOARDS, ROOT, mounted, run

# The schema leaves an annotation open to its data source. These are the Prometheus one's.
PROMETHEUS_ANNOTATION = {"useValueForTime", "step", "titleFormat", "tagKeys"}


def faults(value, kind, path):
    """Where a JSON value departs from a type of Grafana's SDK, which is generated from Grafana's schema."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return min((faults(value, each, path) for each in arguments), key=len)
    if origin is list and isinstance(value, list):
        return [fault for item in value for fault in faults(item, arguments[0], path)]
    if origin is typing.Literal or (isinstance(kind, type) and issubclass(kind, enum.Enum)):
        return [] if value in (arguments or [member.value for member in kind]) else [f"{path}: {value!r}"]
    if hasattr(kind, "from_json") and isinstance(value, dict):
        hints = typing.get_type_hints(kind, vars(sys.modules[kind.__module__]))
        fields = {name.removesuffix("_val").replace("_", ""): hint for name, hint in hints.items()}
        return [
            fault
            for key, inner in value.items()
            for fault in (faults(inner, fields[key.lower()], f"{path}.{key}") if key.lower() in fields else [key] * 9)
        ]
    return [] if isinstance(value, int | float if kind is float else origin or kind) else [f"{path}: {value!r}"]


def schema_faults(board):
    board, found = copy.deepcopy(board), []
    for annotation in board["annotations"]["list"]:
        for key in PROMETHEUS_ANNOTATION:
            del annotation[key]
    for panel in (panel for panel in board["panels"] if panel["type"] != "row"):
        plugin = importlib.import_module(f"grafana_foundation_sdk.models.{panel['type']}")
        found += faults(panel.pop("targets"), list[prometheus.Dataquery], "targets")
        found += faults(panel["options"], plugin.Options, "options")
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            found += faults(custom, plugin.FieldConfig, "custom")
    return found + faults(board, dashboard.Dashboard, "")


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dashboard_fits_grafanas_schema(name):
    assert schema_faults(DASHBOARDS[name]) == []
    panels = [panel for panel in DASHBOARDS[name]["panels"] if panel["type"] != "row"]
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in panels)


@pytest.mark.parametrize("damage", [{"gridPos": {"w": "wide"}}, {"titel": "x"}, {"options": {"graphMode": "dots"}}])
def test_the_schema_check_can_fail(damage):
    board = copy.deepcopy(DASHBOARDS["accuracy"])
    board["panels"][1] |= damage
    assert schema_faults(board)


def test_the_dashboards_are_what_their_script_writes():
    files = runpy.run_path(str(ROOT / "grafana/build.py"))["files"]()
    assert files == {path.name: path.read_text() for path in (ROOT / "grafana/dashboards").iterdir()}


def test_grafana_is_pointed_at_the_dashboards_and_at_prometheus():
    folders = mounted("grafana")
    provisioning = folders["/etc/grafana/provisioning"]
    (provider,) = yaml.safe_load((provisioning / "dashboards/tideturn.yml").read_text())["providers"]
    assert folders[provider["options"]["path"]] == ROOT / "grafana/dashboards"
    (source,) = yaml.safe_load((provisioning / "datasources/prometheus.yml").read_text())["datasources"]
    scraping = yaml.safe_load((mounted("prometheus")["/etc/prometheus"] / "prometheus.yml").read_text())
    assert source["url"] == "http://prometheus:9090"
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]


def test_the_compose_file_is_valid_pinned_and_on_loopback():
    run("docker-compose", "config", "--quiet", cwd=ROOT)
    for service in COMPOSE["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        assert "build" in service or re.fullmatch(r".*:v?\d+\.\d+\.\d+", service["image"])
        assert "healthcheck" in service or "restart" not in service
