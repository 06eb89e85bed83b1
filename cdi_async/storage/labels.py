"""Which labels follow a disk from one object to the next."""

import re
from collections.abc import Mapping

from cdi_async.api import names

_KUBEVIRT_KEY = re.compile(r"([\w.]+\.)?kubevirt\.io/[\w.-]+", re.ASCII)
# These mark what a cron may delete, so they must not spread to a user's own objects.
_NEVER_INHERITED = (names.CRON_LABEL, names.CRON_CLEANUP_LABEL)


def inheritable(labels: Mapping[str, str]) -> dict[str, str]:
    """The labels under `kubevirt.io` and its subdomains."""
    return {key: value for key, value in labels.items() if _KUBEVIRT_KEY.fullmatch(key) and key not in _NEVER_INHERITED}
