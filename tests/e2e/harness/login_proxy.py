"""An HTTP proxy that wants a login, and answers from a directory: login_proxy.py HOST PORT DIRECTORY USER:PASSWORD"""

import base64
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

host, port, directory, login = sys.argv[1:]


class Proxy(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Proxy-Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}":
            return self.send_error(407)
        self.path = urlsplit(self.path).path
        return super().send_head()


ThreadingHTTPServer((host, int(port)), partial(Proxy, directory=directory)).serve_forever()
