"""How to reach a broker: its addresses, TLS and SASL."""

import ssl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec

from tideturn.errors import ConfigError


class Security(msgspec.Struct, frozen=True, kw_only=True):
    protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    username: str | None = None
    password: str | None = None
    password_file: str | None = None
    token_file: str | None = None  # Read anew for each connection, so that something else can keep it fresh.
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password: str | None = None

    def __repr__(self) -> str:
        return f"Security({self.chosen_protocol})"

    @property
    def chosen_protocol(self) -> str:
        """Unless told otherwise, credentials travel only under TLS."""
        return self.protocol or (
            "SASL_SSL" if self.mechanism else "SSL" if self.ca_file or self.cert_file else "PLAINTEXT"
        )

    def check(self) -> None:
        if self.chosen_protocol.startswith("SASL") != bool(self.mechanism or self.username or self.token_file) or (
            self.chosen_protocol.startswith("SASL") and not self.mechanism
        ):
            raise ConfigError("[security]: SASL needs a `mechanism`, and a protocol of SASL_SSL or SASL_PLAINTEXT")
        if self.mechanism == "OAUTHBEARER" and not self.token_file:
            raise ConfigError("[security]: OAUTHBEARER needs `token_file`")
        if self.mechanism not in (None, "OAUTHBEARER") and not (
            self.username and (self.password or self.password_file)
        ):
            raise ConfigError(f"[security]: {self.mechanism} needs `username`, and `password` or `password_file`")
        if (self.ca_file or self.cert_file) and not self.chosen_protocol.endswith("SSL"):
            raise ConfigError("[security]: certificates need a protocol of SSL or SASL_SSL")

    def read_password(self) -> str | None:
        return Path(self.password_file).read_text().rstrip("\r\n") if self.password_file else self.password


@dataclass(frozen=True)
class Broker:
    address: str  # One or more, with commas between.
    security: Security = Security()  # noqa: RUF009  It is frozen.

    def __str__(self) -> str:
        return self.address

    @property
    def addresses(self) -> list[str]:
        return [address.strip() for address in self.address.split(",")]

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """Certificates and host names are always verified."""
        security = self.security
        if not security.chosen_protocol.endswith("SSL"):
            return None
        try:
            context = ssl.create_default_context(cafile=security.ca_file)
            if security.ca_file:
                # Python 3.13 also demands extensions that many private authorities, such as Strimzi's, leave out.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if security.cert_file:
                context.load_cert_chain(security.cert_file, security.key_file, security.key_password or "")
        except OSError as error:
            files = ", ".join(filter(None, (security.ca_file, security.cert_file, security.key_file)))
            raise ConfigError(f"[security]: cannot load {files}: {error}") from None
        return context
