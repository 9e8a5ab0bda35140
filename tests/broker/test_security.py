"""TLS, mutual TLS, SASL and ACLs, on a real broker with a listener for each."""

import base64
import contextlib
import json
import time
from types import SimpleNamespace

import pytest
import trustme
from confluent_kafka import admin as kafka
from cryptography.hazmat.primitives import serialization

from tests.broker.site import Site
from tests.kit import command, encoded, messy_stream
from tideturn.devkafka.broker import HOST, free_port, local_broker

pytestmark = pytest.mark.xdist_group("security")

PASSWORD = "correct-horse-battery"
RECORDS = messy_stream(3, 300)
MODULES = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    server = authority.issue_cert(HOST)
    key = serialization.load_pem_private_key(server.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "server.pem").write_bytes(pkcs8 + server.cert_chain_pems[0].bytes())
    claims = [{"alg": "none"}, {"sub": "worker", "iat": int(time.time()), "exp": int(time.time()) + 3600}]
    (folder / "token").write_bytes(
        b"".join(base64.urlsafe_b64encode(json.dumps(c).encode()).rstrip(b"=") + b"." for c in claims)
    )
    (folder / "password").write_text(f"{PASSWORD}\n")
    ports = {name: free_port() for name in ("PLAINTEXT", "CONTROLLER", "TLS", "MUTUAL", "LOGIN")}
    properties = {
        "listeners": ",".join(f"{name}://{HOST}:{port}" for name, port in ports.items()),
        "controller.quorum.voters": f"1@{HOST}:{ports['CONTROLLER']}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,TLS:SSL,MUTUAL:SSL,LOGIN:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.pem",
        "ssl.principal.mapping.rules": "RULE:^.*$/worker/",
        "listener.name.mutual.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.login.plain.sasl.jaas.config": (
            f'{MODULES}.plain.PlainLoginModule required user_worker="{PASSWORD}";'
        ),
        "listener.name.login.scram-sha-512.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        "listener.name.login.oauthbearer.sasl.jaas.config": (
            f'{MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with local_broker(ports["PLAINTEXT"], folder / "kafka", properties):
        admin = kafka.AdminClient({"bootstrap.servers": f"{HOST}:{ports['PLAINTEXT']}", "log_level": 0})
        scram = kafka.ScramCredentialInfo(kafka.ScramMechanism.SCRAM_SHA_512, 4096)
        admin.alter_user_scram_credentials([kafka.UserScramCredentialUpsertion("worker", scram, PASSWORD.encode())])[
            "worker"
        ].result()
        yield SimpleNamespace(folder=folder, ports=ports)


@pytest.fixture
def site(secured, tmp_path):
    with contextlib.closing(Site(f"{HOST}:{secured.ports['PLAINTEXT']}", tmp_path)) as site:
        site.create_input()
        yield site


def secure(site, secured, listener, **security):
    site.broker = f"{HOST}:{secured.ports[listener]}"
    site.security = {
        k: secured.folder / v if k.endswith("_file") else v for k, v in ({"ca_file": "ca.pem"} | security).items()
    }
    site.add_pipeline(site.name)


def grant_the_documented_acls(site):
    kinds, patterns, operations = kafka.ResourceType, kafka.ResourcePatternType, kafka.AclOperation
    own = [operations.CREATE, operations.WRITE, operations.ALTER, operations.DESCRIBE_CONFIGS]
    rights = [
        (kinds.TOPIC, site.name, patterns.LITERAL, [operations.READ, operations.WRITE]),  # Writing is for `feed`.
        (kinds.TOPIC, f"{site.name}.", patterns.PREFIXED, own),
        (kinds.TOPIC, f"tideturn.{site.name}.", patterns.PREFIXED, [*own, operations.READ]),
        (kinds.GROUP, f"tideturn.{site.name}", patterns.PREFIXED, [operations.READ]),
        (kinds.TRANSACTIONAL_ID, f"tideturn.{site.name}.", patterns.PREFIXED, [operations.WRITE]),
    ]
    allowed = kafka.AclPermissionType.ALLOW
    bindings = [
        kafka.AclBinding(*place, "User:worker", "*", each, allowed) for *place, granted in rights for each in granted
    ]
    for created in site.admin.create_acls(bindings).values():
        created.result()


LOGIN = {"username": "worker", "password_file": "password"}
WAYS_IN = {
    "tls": ("TLS", {}),
    "mutual tls": ("MUTUAL", {"cert_file": "client.pem"}),
    "plain": ("LOGIN", LOGIN | {"mechanism": "PLAIN"}),
    "scram": ("LOGIN", {"mechanism": "SCRAM-SHA-512", "username": "worker", "password": PASSWORD}),
    "oauth": ("LOGIN", {"mechanism": "OAUTHBEARER", "token_file": "token"}),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_command_gets_in_with_the_documented_acls_and_shows_no_secret(site, secured, way):
    grant_the_documented_acls(site)
    secure(site, secured, WAYS_IN[way][0], **WAYS_IN[way][1])
    (site.folder / "in.jsonl").write_bytes(b"\n".join(encoded(RECORDS)))
    site.sent[0] = RECORDS
    finished = [command("feed", site.folder / "in.jsonl", "--topic", site.name, "--config", site.config)]
    worker = site.start(options=["--verbose"])
    site.assert_unbroken()
    worker.stop()
    finished += [command(name, site.config, site.name) for name in ("inspect", "reset")]
    assert [each.status for each in finished] == [0] * 3, finished
    stored = b"".join(m.value() or b"" for topic in site.topics.state(False) for m in site.read(topic))
    everything = f"{finished}{worker.log}{stored}"
    assert PASSWORD not in everything and (secured.folder / "token").read_text() not in everything


@pytest.mark.parametrize(
    ("listener", "security", "cause"),
    [
        ("LOGIN", {"mechanism": "SCRAM-SHA-512", "username": "worker", "password": "wrong-guess"}, "refused the SCRAM"),
        ("TLS", {"ca_file": "other-ca.pem"}, "certificate"),
        ("MUTUAL", {}, "[security]"),
        ("LOGIN", LOGIN | {"mechanism": "PLAIN"}, "ACL"),
    ],
    ids=["wrong password", "unknown authority", "no certificate", "no rights"],
)
def test_a_refusal_gives_one_clear_message(site, secured, listener, security, cause):
    secure(site, secured, listener, **security)
    worker = site.start()
    assert worker.wait(60) == 2
    assert worker.log.startswith("Error: ") and cause in worker.log
    assert "Traceback" not in worker.log and "wrong-guess" not in worker.log
