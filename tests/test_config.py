import pytest

from tideturn.config import load_config
from tideturn.errors import ConfigError

GOOD = '[pipelines.my-prices]\ninput = "prices"\ntarget = "label"\nlearner = "vfdt"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('brokr = "x"\n' + GOOD, "did you mean 'broker'"),
        (GOOD + "ignor = []", "did you mean 'ignore'"),
        (GOOD + "settings = { grace = 1 }", "grace_period"),
        (GOOD + 'ignore = "x"', "Expected `array`"),
        (GOOD.replace('target = "label"', ""), "`target` is missing"),
        (GOOD.replace('input = "prices"', ""), "`input`"),
        (GOOD.replace('"prices"', '"my-prices.rejected"'), "own topics"),
        (GOOD.replace("my-prices", '"../up"'), "only letters"),
        (GOOD + "[[", "line 5|end of document"),
        ("", "no .pipelines"),
    ],
)
def test_a_wrong_config_names_the_cause(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("keys", "routed_by", "field"),
    [
        ('entities = ["card"]', "entity", "card"),
        ('entities = ["card", "shop"]', "global", None),
        ('entities = ["card", "shop"]\nscope = "partition"', None, None),
        ('entities = ["card"]\ngroup_by = "card"', "group", "card"),
        ('entities = ["card"]\ngroup_by = "shop"', "global", "shop"),
        ('entities = ["card"]\ngroup_by = "shop"\nscope = "partition"', "group", "shop"),
    ],
)
def test_all_the_rows_of_an_entity_are_routed_to_one_model(tmp_path, keys, routed_by, field):
    (tmp_path / "c.toml").write_text(GOOD + keys)
    config = load_config(tmp_path / "c.toml")["my-prices"]
    assert (config.topology.routed_by, config.routing_field) == (routed_by, field)
    assert config.stage.has_store == ("group_by" in keys)


@pytest.mark.parametrize("login", ["key:SEC/RET", "key:123/SECRET"])
def test_a_registry_password_that_would_be_misread_is_refused_unseen(tmp_path, login):
    (tmp_path / "c.toml").write_text(GOOD + f'format = "avro"\nschema_registry = "https://{login}@host"')
    with pytest.raises(ConfigError, match="percent-encoded") as refusal:
        load_config(tmp_path / "c.toml")
    assert "SEC" not in str(refusal.value)


def test_any_value_can_come_from_the_environment(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_text(GOOD)
    monkeypatch.setenv("TIDETURN_BROKER", "kafka:9092")
    monkeypatch.setenv("TIDETURN_PORT", "set by something else")
    monkeypatch.setenv("TIDETURN_PIPELINES__MY_PRICES__IGNORE", '["a", "b"]')
    monkeypatch.setenv("TIDETURN_PIPELINES__MY_PRICES__CHECKPOINT_INTERVAL", "2.5")
    config = load_config(tmp_path / "c.toml")["my-prices"]
    assert (config.broker.address, config.options["ignore"], config.running.checkpoint_interval) == (
        "kafka:9092",
        ["a", "b"],
        2.5,
    )
