"""Copies a claim into each claim that asks for that: a server pod writes the target, and a source pod sends to it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.installation.settings import Settings
from cdi_async.reconcilers.clone import turns
from cdi_async.reconcilers.clone.filler import CloneFiller, concerns
from cdi_async.reconcilers.clone.sender import SENDERS
from cdi_async.runtime import Cache, Controller, Key, Watch, via
from cdi_async.storage.requests import has_failed, is_filled
from cdi_async.transfer.claim_users import WORKER_PODS


def _same_source(cache: Cache, claim: Claim) -> Iterable[Key]:
    return [key for source in turns.by_source.keys(claim) for key in cache.lookup(turns.by_source, source)]


def controller(settings: Settings) -> Controller:
    watches: tuple[Watch[Any], ...] = (
        Watch(WORKER_PODS, SENDERS.wakes),
        Watch(Claim, via(turns.by_source), on=lambda it: (it.status.phase, is_filled(it), has_failed(it))),
        Watch(Claim, _same_source, on=is_filled),
        Watch(DataVolume, via(turns.by_source), on=lambda it: it.status.phase),
    )
    return replace(CloneFiller(settings).controller("clone", *watches), when=concerns)
