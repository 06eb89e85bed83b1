import base64
import json
from datetime import UTC, datetime

import pytest

from cdi_async.images import SettingError
from cdi_async.images.checksum import parse_checksum
from cdi_async.images.remote import GcsSource, HttpSource, Login, Network, RegistrySource, S3Source
from cdi_async.images.sources.http import checksum_in
from cdi_async.images.sources.network import may_share_credentials, parse_headers, parse_url, proxy_for
from cdi_async.images.sources.registry.reference import Reference, login_for, parse_reference
from cdi_async.images.sources.s3 import guess_region, signed_headers

A, B = "a" * 64, "b" * 64


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("https://h.test/a%2Fb?s=x%2By%2f+z", "https://h.test/a%2Fb?s=x%2By%2f+z"),
        (" HTTP://H.test/my disk é.img#part\n", "http://h.test/my%20disk%20%C3%A9.img"),
        ("http://bücher.test", "http://xn--bcher-kva.test/"),
        ("http://[::1]:81/x", "http://[::1]:81/x"),
    ],
)
def test_urls_keep_their_escapes(text, url):
    assert str(parse_url(text)) == url


@pytest.mark.parametrize(
    "text", ["", "ftp://h/x", "http://", "http://h:99999/", "http://u:hunter2@[x/", "http://a..b/"]
)
def test_a_bad_url_is_refused_without_being_quoted(text):
    with pytest.raises(SettingError) as refusal:
        parse_url(text)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        ("http://h.test:80/b", True),
        ("https://h.test/b", True),
        ("http://h.test:81/", False),
        ("http://sub.h.test/", False),
    ],
)
def test_credentials_stay_at_home(other, shared):
    assert may_share_credentials(parse_url("http://h.test/a"), parse_url(other)) is shared
    assert not may_share_credentials(parse_url("https://h.test/a"), parse_url("http://h.test/a"))


@pytest.mark.parametrize(
    ("url", "direct"),
    [
        ("http://a.corp.test/", True),
        ("http://corp.test/", True),
        ("http://notcorp.test/", False),
        ("http://10.1.2.3/", True),
        ("http://11.1.2.3/", False),
        ("http://[fd00::5]/", True),
        ("http://one.test:81/", True),
        ("http://one.test/", False),
        ("https://elsewhere.test/", True),
    ],
)
def test_no_proxy_takes_hosts_suffixes_and_networks(url, direct):
    variables = {"HTTP_PROXY": "proxy.test:3128", "no_proxy": ".Corp.test, 10.0.0.0/8,fd00::/8,one.test:81"}
    assert (proxy_for(parse_url(url), Network(proxy_variables=variables)) is None) is direct


def test_headers_are_trimmed_and_cannot_smuggle_another():
    assert parse_headers(["\ufeff X-A :  b: c \r\n", "", "Range: bytes=0-1"]) == [("X-A", "b: c")]
    for line in ("hunter2", "A: hunter2\r\nB: c"):
        with pytest.raises(SettingError) as refusal:
            parse_headers([line])
        assert "hunter2" not in str(refusal.value)


def test_no_repr_shows_a_secret():
    login = Login("u", "hunter2")
    values = [login, HttpSource("http://h/?hunter2"), S3Source("", login), GcsSource("", "hunter2")]
    values += [RegistrySource("", login), Network(proxy_variables={"http_proxy": "u:hunter2@h"})]
    assert "hunter2" not in repr(values)


def test_checksums_are_read_in_any_case_and_must_be_whole():
    assert parse_checksum(f" SHA256:{A.upper()}\r\n") == f"sha256:{A}"
    for text in (A, f"sha256:{A[1:]}", f"crc:{A}"):
        with pytest.raises(SettingError):
            parse_checksum(text)


LISTINGS = {
    "GNU": (f"{B}  other.img\n{A}  disk.img\n", A),
    "GNU, binary, CRLF": (f"{A.upper()} *./disk.img\r\n", A),
    "BSD, signed": (f"-----BEGIN PGP SIGNED MESSAGE-----\n# disk.img: 5 bytes\nSHA256 (disk.img) = {A}\n", A),
    "SHA-256 is preferred": (f"SHA512 (disk.img) = {B}{B}\nSHA256 (disk.img) = {A}", A),
    "in a directory": (f"{A}  x/disk.img", A),
    "ambiguous": (f"{A}  x/disk.img\n{B}  y/disk.img", None),
    "another algorithm of that length": (f"BLAKE3 (disk.img) = {A}", None),
    "only a longer name": (f"{A}  old-disk.img", None),
}


@pytest.mark.parametrize(("listing", "digits"), LISTINGS.values(), ids=LISTINGS)
def test_checksum_listings(listing, digits):
    assert checksum_in(listing, "disk.img") == (digits and f"sha256:{digits}")


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("bucket.s3-ap-south-1.amazonaws.com", "ap-south-1"),
        ("s3.amazonaws.com", "us-east-1"),
        ("nyc3.spaces.test", "nyc3"),
        ("s3.fr-par.cloud.test", "fr-par"),
        ("127.0.0.1", "us-east-1"),
        ("minio", "us-east-1"),
    ],
)
def test_the_region_is_guessed_from_the_host(host, region):
    assert guess_region(host) == region


def test_the_signature_is_that_of_the_example_in_amazons_manual():
    login = Login("AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY")
    url = parse_url("https://examplebucket.s3.amazonaws.com/?max-keys=2&prefix=J")
    headers = dict(signed_headers("GET", url, login, None, "us-east-1", datetime(2013, 5, 24, tzinfo=UTC)))
    assert headers["Authorization"].endswith("=34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7")


@pytest.mark.parametrize(
    ("url", "reference"),
    [
        ("docker://fedora", Reference("docker.io", "library/fedora")),
        ("docker://kubevirt/cirros:v1", Reference("docker.io", "kubevirt/cirros", "v1")),
        ("docker://localhost/a", Reference("localhost", "a")),
        (f"docker://R.test:5000/a/b:t@sha256:{A}", Reference("r.test:5000", "a/b", "t", f"sha256:{A}")),
    ],
)
def test_image_names(url, reference):
    assert parse_reference(url) == reference


@pytest.mark.parametrize(
    "url", ["r.test/a", "docker://", "docker://r.test/A", "docker://r.test/a/../b", "oci-archive:x"]
)
def test_bad_image_names(url):
    with pytest.raises(SettingError):
        parse_reference(url)


@pytest.mark.parametrize(
    ("image", "user"),
    [
        ("r.test/a", "host"),
        ("r.test/team/a", "team"),
        ("r.test/teammate/a", "host"),
        ("r.test:5000/a", None),
        ("eu.cloud.test/a", "wild"),
        ("a.eu.cloud.test/a", None),
        ("r.test.other.test/a", None),
        ("fedora", "hub"),
    ],
)
def test_only_the_closest_entry_of_a_docker_config_is_used(image, user):
    auths = {
        "https://r.test": {"auth": base64.b64encode(b"host:p:w").decode()},
        "r.test/team": {"username": "team", "password": "p:w"},
        "*.cloud.test": {"username": "wild", "password": "p:w"},
        "https://index.docker.io/v1/": {"username": "hub", "password": "p:w"},
    }
    for config in ({"auths": auths}, auths):
        assert login_for(parse_reference(f"docker://{image}"), json.dumps(config)) == (user and Login(user, "p:w"))
