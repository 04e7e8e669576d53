"""Certificates as sites create them, against real TLS servers."""

import contextlib
import subprocess
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx2
import pytest
import servers
import trustme
from support import find_free_port, require_programs

from streamspot.outputs.mqtt import MqttConnection
from streamspot.settings import MqttSettings
from streamspot.util.http import HttpClient


def is_trusted(tls, ca_file):
    with (
        servers.run_web_server(lambda request: request.reply(), tls) as url,
        HttpClient(ca_file, timeout_s=20) as client,
    ):
        try:
            return client.get(url).is_success
        except httpx2.ConnectError as error:
            assert "CERTIFICATE_VERIFY_FAILED" in str(error)
            return False


def issue_as_mosquitto_documents(directory, common_name):
    """Follow mosquitto-tls(7): a CA without key usage, and a certificate without extensions."""
    require_programs("openssl")
    directory.mkdir(exist_ok=True)
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -new -x509 {new_key} -extensions v3_ca -subj /CN=site -keyout ca.key -out ca.crt",
        f"req -new {new_key} -subj /CN={common_name} -keyout tls.key -out tls.csr",
        "x509 -req -in tls.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out tls.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, **servers.NO_STDIO)
    return SimpleNamespace(
        ca=directory / "ca.crt", chain=directory / "tls.crt", key=directory / "tls.key"
    )


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_broker_that_follows_the_mosquitto_manual_is_trusted(tmp_path, host):
    tls = issue_as_mosquitto_documents(tmp_path, host)
    port = find_free_port()
    settings = MqttSettings(f"mqtts://site:secret@{host}:{port}", ca_file=tls.ca)
    with (
        servers.run_mosquitto(tmp_path, port, "secret", tls),
        contextlib.closing(MqttConnection(settings)) as connection,
    ):
        connection.open()
        assert connection.is_open


def test_a_common_name_must_be_the_address_and_come_from_the_ca(tmp_path):
    other_address = issue_as_mosquitto_documents(tmp_path / "a", "192.0.2.1")
    other_ca = issue_as_mosquitto_documents(tmp_path / "b", "127.0.0.1")
    assert not is_trusted(other_address, other_address.ca)
    assert not is_trusted(other_ca, other_address.ca)


def test_only_the_exact_self_signed_certificate_is_pinned(tmp_path):
    tls = servers.create_self_signed_certificate(tmp_path, "IP Camera")
    other = servers.create_self_signed_certificate(tmp_path / "other", "IP Camera")
    assert is_trusted(tls, tls.chain)
    assert not is_trusted(tls, other.chain)
    assert not is_trusted(tls, None)


def test_an_expired_certificate_of_another_name_is_trusted_only_if_pinned(tmp_path):
    tls = SimpleNamespace(chain=tmp_path / "tls.pem", key=tmp_path / "tls.key")
    authority = trustme.CA()
    certificate = authority.issue_cert("camera.example", not_after=datetime(2020, 1, 1, tzinfo=UTC))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(tls.chain)
    certificate.private_key_pem.write_to_path(tls.key)
    assert is_trusted(tls, tls.chain)
    assert not is_trusted(tls, tmp_path / "ca.pem")
