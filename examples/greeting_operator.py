"""Adds a finalizer and a webhook to greetings.py: python examples/greeting_operator.py PORT CERTIFICATE KEY"""

import dataclasses
import logging
import ssl
import sys
from pathlib import Path

import greetings
from aiohttp import web
from greetings import Greeting

from cdi_async.runtime import AdmissionRequest, Context, Key, Manager, Verdict, Webhook, finalizer, metadata_patch


def file_of(greeting: Greeting) -> Path:
    return Path(f"{greeting.metadata.uid}.txt")  # It stands for anything outside the cluster.


async def clean_up(context: Context, greeting: Greeting) -> None:
    file_of(greeting).unlink(missing_ok=True)


async def reconcile(context: Context, key: Key) -> None:
    if greeting := await finalizer(context, context.cache.get(Greeting, key), "example.com/file", clean_up):
        file_of(greeting).write_text(greeting.spec.text)
        await greetings.reconcile(context, key)


async def sign(request: AdmissionRequest[Greeting]) -> Verdict:
    return request.patch(metadata_patch(request.object, annotations={"example.com/author": request.user.username}))


controller = dataclasses.replace(greetings.controller, reconcile=reconcile)
webhook = Webhook("/sign", Greeting, sign, mutating=True)

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(sys.argv[2], sys.argv[3])
    app = web.Application()
    app.add_routes([webhook.route()])
    Manager([controller]).mount(app)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), ssl_context=tls)  # In a pod, leave the host out.
