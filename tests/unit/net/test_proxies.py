import pytest
from yarl import URL

from cdi_async.errors import UserError
from cdi_async.net.proxies import proxy_for


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "api.example", False),
        ("", "localhost", True),
        ("", "127.0.0.2", True),
        ("", "[::1]", True),
        ("*", "api.example", True),
        ("*", "192.0.2.1", True),
        ("other, .EXAMPLE", "api.example", True),
        ("*.example", "api.example", True),
        ("ample", "api.example", False),
        ("api.example:6443", "api.example", True),
        ("api.example:443", "api.example", False),
        ("192.0.2.0/24", "192.0.2.1", True),
        ("192.0.2.0/24", "198.51.100.1", False),
        ("192.0.2.1:6443", "192.0.2.1", True),
        ("2001:db8::/32", "[2001:db8::1]", True),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    chosen = proxy_for(URL(f"https://{host}:6443"), {"HTTPS_PROXY": "proxy.example:3128", "no_proxy": no_proxy})
    assert chosen == (None if direct else URL("http://proxy.example:3128"))


@pytest.mark.parametrize("proxy", ["http://me:hunter2@proxy:port", "http://", "ftp://proxy"])
def test_a_bad_proxy_is_named_but_not_quoted(proxy):
    with pytest.raises(UserError, match="HTTPS_PROXY is not") as caught:
        proxy_for(URL("https://api.example"), {"https_proxy": proxy})
    assert "hunter2" not in str(caught.value)
