"""Annotates each ConfigMap labelled example.com/count with its number of keys: python examples/key_counter.py"""

import asyncio
import logging
import sys

from cdi_async import UserError
from cdi_async.runtime import Context, Controller, Key, Kind, Manager, Resource, Source, metadata_patch


class ConfigMap(Resource, frozen=True, kw_only=True):
    kind = Kind("v1", "ConfigMap", "configmaps")

    data: dict[str, str] | None = None  # Declare only what you read.


async def reconcile(context: Context, key: Key) -> None:
    if not (config := context.cache.get(ConfigMap, key)):
        return
    count = str(len(config.data or {}))
    if patch := metadata_patch(config, annotations={"example.com/keys": count}):
        await context.client.patch(config, patch)
        context.events.normal(config, "Counted", f"It has {count} keys")


key_counter = Controller(Source(ConfigMap, labels="example.com/count"), reconcile)

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    try:
        asyncio.run(Manager([key_counter]).run())
    except UserError as error:  # Such as a missing kubeconfig. Its message has the remedy.
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
