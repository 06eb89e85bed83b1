"""A kind of your own, with a child and a condition. python examples/greetings.py prints its CRD."""

import json
from typing import Annotated

from cdi_async import runtime
from cdi_async.runtime import Column, Condition, Context, Controller, Key, Kind, Model, Resource, Rule, Watch


class Spec(Model, frozen=True, kw_only=True):
    text: Annotated[str, Rule("self != ''", "Say something")]
    """What to say."""


class Status(Model, frozen=True, kw_only=True):
    conditions: tuple[Condition, ...] = ()


class Greeting(Resource, frozen=True, kw_only=True):
    kind = Kind("example.com/v1", "Greeting", "greetings")

    spec: Spec
    status: Status = Status()


ConfigMap = runtime.metadata_only(Kind("v1", "ConfigMap", "configmaps"))
crd = runtime.crd_for(Greeting, columns=[Column("Text", ".spec.text")])


async def reconcile(context: Context, key: Key) -> None:
    if not (greeting := context.cache.get(Greeting, key)):
        return  # Kubernetes deletes its child.
    child = {"metadata": {"name": key.name}, "data": {"text": greeting.spec.text}}
    try:
        await context.client.ensure_child(greeting, ConfigMap, child)
        ready, reason, message = True, "Published", ""
    except runtime.NotOwnedError as error:
        ready, reason, message = False, "NameTaken", str(error)
    old, generation = greeting.status.conditions, greeting.metadata.generation
    new = runtime.set_condition(old, "Ready", ready, reason, message, now=context.now(), generation=generation)
    await context.client.patch_status(greeting, Status(conditions=new))


controller = Controller(Greeting, reconcile, watches=[Watch(ConfigMap, runtime.same_name)])

if __name__ == "__main__":
    print(json.dumps(crd))
