"""nginx on loopback, which ends TLS and speaks TLS to what is behind it, as an ingress controller does."""

import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from tests.e2e.harness.cluster import eventually
from tests.e2e.harness.node import CACHE

_VALUES = yaml.safe_load((Path(__file__).parents[3] / "charts/cdi-async/values.yaml").read_text())
_DIRECTIVES = {"proxy-body-size": "client_max_body_size", "proxy-request-buffering": "proxy_request_buffering"}
# What ingress-nginx makes of the chart's annotations.
STREAMING = " ".join(
    f"{directive} {_VALUES['uploadProxy']['ingress']['annotations'][f'nginx.ingress.kubernetes.io/{name}']};"
    for name, directive in _DIRECTIVES.items()
)

_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
http {{
  access_log off;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate {tls}/tls.crt; ssl_certificate_key {tls}/tls.key;
    ssl_protocols TLSv1.2 TLSv1.3; proxy_ssl_protocols TLSv1.2 TLSv1.3;
    location /v1beta1/ {{ proxy_pass https://127.0.0.1:{behind}; proxy_http_version 1.1; {settings} }}
  }}
}}
"""


def _listens(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def nginx_before(behind, tls, directory, settings=STREAMING):
    """Yield the port of an nginx that relays to the port `behind`, with the certificate in the directory `tls`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    directory.mkdir()
    (directory / "nginx.conf").write_text(_CONFIGURATION.format(port=port, behind=behind, tls=tls, settings=settings))
    with subprocess.Popen([CACHE / "servers/debian/usr/sbin/nginx", "-p", directory, "-c", "nginx.conf"]) as nginx:
        try:
            eventually(lambda: _listens(port), "nginx to listen")
            yield port
        finally:
            nginx.terminate()
