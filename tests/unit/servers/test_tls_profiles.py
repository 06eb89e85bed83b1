import ssl

import pytest

from cdi_async.api.cdiconfig import CustomTlsProfile, TlsSecurityProfile
from cdi_async.pki.tls import server_context
from cdi_async.servers.tls_profiles import tls_settings
from tests.support.uploads import Signer


def custom(version, *ciphers):
    return TlsSecurityProfile(type="Custom", custom=CustomTlsProfile(ciphers=ciphers, min_tls_version=version))


@pytest.mark.parametrize(
    ("profile", "oldest", "cbc"),
    [
        (None, ssl.TLSVersion.TLSv1_2, False),
        (TlsSecurityProfile(type="Custom"), ssl.TLSVersion.TLSv1_2, False),
        (TlsSecurityProfile(type="Old"), ssl.TLSVersion.TLSv1, True),
        (TlsSecurityProfile(type="Modern"), ssl.TLSVersion.TLSv1_3, False),
        (custom("VersionTLS11", "ECDHE-RSA-AES128-SHA"), ssl.TLSVersion.TLSv1_1, True),
        (custom("VersionTLS12", "TLS_AES_128_GCM_SHA256", "ALL", "made-up"), ssl.TLSVersion.TLSv1_3, False),
    ],
)
def test_every_profile_gives_a_context_that_loads(tmp_path, profile, oldest, cbc):
    directory = Signer(tmp_path / "ca.crt").issue(tmp_path, "server", "localhost")
    context = server_context(directory, settings=lambda: tls_settings(profile)).current()
    names = {cipher["name"] for cipher in context.get_ciphers()}
    assert (context.minimum_version, "ECDHE-RSA-AES128-SHA" in names) == (oldest, cbc)
