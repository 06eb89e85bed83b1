"""CDI's controllers inside your own aiohttp application: python examples/embedded.py [PORT]"""

import logging
import sys

from aiohttp import web

import cdi_async


async def hello(_: web.Request) -> web.Response:
    return web.Response(text="Hello from your own application\n")


app = web.Application()
app.router.add_get("/", hello)
cdi_async.create_manager().mount(app)  # Adds /healthz, /readyz and /metrics, and runs while the application does.

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    try:
        web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
    except cdi_async.UserError as error:  # Such as a missing kubeconfig. Its message has the remedy.
        sys.exit(str(error))
