import subprocess
import sys

import pytest

from cdi_async.errors import UserError
from cdi_async.pki import tls, tokens
from cdi_async.pki.certificates import key_pem, new_rsa_key, public_key_pem


def test_the_servers_start_without_the_libraries_that_sign():
    code = "import sys, cdi_async.servers.apiserver, cdi_async.servers.upload_proxy; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cryptography", "jwt"} & set(loaded)


def test_a_key_that_is_parsed_late_is_still_checked_at_the_start(tmp_path):
    key, path = new_rsa_key(), tmp_path / "id_rsa"
    path.write_bytes(public_key_pem(key))
    with pytest.raises(UserError, match="holds no private key"):
        tls.reloading_key(path, "PRIVATE KEY", tokens.read_signing_key)
    path.write_bytes(key_pem(key))
    current = tls.reloading_key(path, "PRIVATE KEY", tokens.read_signing_key)
    path.write_bytes(key_pem(key)[:500])  # Half written.
    assert current().public_key() == key.public_key()
