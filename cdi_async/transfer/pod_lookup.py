"""Lists the pods of a namespace that are not ours, and so are not cached."""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import anyio

from cdi_async.api import names
from cdi_async.api.core import Pod
from cdi_async.runtime import Client

_NOT_OURS = f"{names.APP_LABEL}!={names.APP}"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


@dataclass
class _Listings:
    """The lists of one namespace, numbered as they begin."""

    turn: anyio.Lock = field(default_factory=anyio.Lock)
    begun: int = 0
    answered: int = 0
    pods: list[Pod] = field(default_factory=list)


class PodLookup:
    """The server scans a whole namespace for each list, so all who ask during one list share the next."""

    def __init__(self) -> None:
        self._by_namespace: WeakValueDictionary[str, _Listings] = WeakValueDictionary()

    async def others(self, client: Client, namespace: str) -> list[Pod]:
        """The unfinished pods that are not ours, from a list that began after this call did."""
        listings = self._by_namespace.setdefault(namespace, _Listings())
        too_old = listings.begun
        async with listings.turn:
            if listings.answered <= too_old:
                listings.begun += 1
                listings.pods = await client.list(Pod, namespace, labels=_NOT_OURS, fields=_UNFINISHED, cached=True)
                listings.answered = listings.begun
            return listings.pods
