"""What differs from one host to another: certificate checks, and a file system that cannot be written to."""

import datetime
import os
import ssl
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tideturn.security import Broker, Security


def certificate(name, key, issuer_key, extension):
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, "authority"))
    span = datetime.datetime(2020, 1, 1), datetime.datetime(2090, 1, 1)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *span)
    return (
        builder.add_extension(extension, True)
        .sign(issuer_key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )


def shake_hands(client, server, host):
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(to_client, to_server, server_hostname=host), server.wrap_bio(to_server, to_client, True)
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    ends[0].do_handshake()


def test_a_plain_private_authority_is_trusted_under_python_313s_rules(tmp_path, monkeypatch):
    usual = ssl.create_default_context

    def strict(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    authority, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    (tmp_path / "ca").write_bytes(certificate("authority", authority, authority, x509.BasicConstraints(True, None)))
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    names = x509.SubjectAlternativeName([x509.DNSName("kafka.test")])
    (tmp_path / "server").write_bytes(private + certificate("kafka.test", key, authority, names))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "server")
    ours = Broker("kafka.test:9093", Security(ca_file=str(tmp_path / "ca"))).tls
    shake_hands(ours, server, "kafka.test")
    for client, host in ((strict(cafile=tmp_path / "ca"), "kafka.test"), (ours, "another.test")):
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(client, server, host)


def test_a_kernel_cache_that_cannot_be_written_to_is_still_read(tmp_path):
    # Permissions do not bind root, so the refusal is made by an audit hook.
    script = """
import errno, os, sys
def refuse_writing(event, arguments):
    is_writing = event == "open" and (arguments[2] or 0) & (os.O_WRONLY | os.O_RDWR)
    if is_writing and str(arguments[0]).startswith(os.environ["NUMBA_CACHE_DIR"]):
        raise OSError(errno.EROFS, "Read-only file system")
if sys.argv[1] == "read-only":
    sys.addaudithook(refuse_writing)
from tideturn.pipeline.features.encoding import key_of
key_of(1.0)
print(sum(key_of.stats.cache_hits.values()))
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [
        int(subprocess.check_output([sys.executable, "-c", script, mode], env=environment))
        for mode in ("read-only", "writable", "read-only")
    ]
    assert hits == [0, 0, 1]
