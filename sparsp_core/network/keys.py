"""A machine's key file, and the TLS in which both ends prove that they have it.

The file is a private key with its own certificate. Each end presents that certificate, and trusts no other.
"""

import datetime
import os
import ssl
import sys
from pathlib import Path

from sparsp_core.errors import InputError


def write(path: Path) -> None:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    except ImportError:
        raise InputError(
            f'Making a key file needs one more package. Run: "{sys.executable}" -m pip install cryptography'
        ) from None
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=SparSP")
    # It never expires, so a wrong clock cannot lock its owner out.
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    pem = serialization.Encoding.PEM
    content = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    content += certificate.sign(key, None).public_bytes(pem)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
        file.write(content)


def context(path: Path, *, serving: bool) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serving else ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version, tls.check_hostname, tls.verify_mode = ssl.TLSVersion.TLSv1_3, False, ssl.CERT_REQUIRED
    if serving:
        tls.num_tickets = 0
    try:
        tls.load_cert_chain(path, password="")
        tls.load_verify_locations(path)
    except ssl.SSLError:
        raise InputError(f"{path} is not a key file that serve wrote. Copy that file whole, as it is.") from None
    except OSError as error:
        raise InputError(f"The key file {path} cannot be read: {error.strerror}.") from None
    return tls
