"""Writing a worker's state to its claim, and saying so when the API server will not have it."""

from collections.abc import Mapping

from cdi_async.api.datavolume import DataVolume
from cdi_async.api.storage import Claim
from cdi_async.policy.refusals import Why, is_refusal
from cdi_async.runtime import ApiError, Client, Context, NotFoundError, ObjectMeta, metadata_patch


class ClaimUpdateRefusedError(Exception):
    def __init__(self, claim: Claim, error: ApiError) -> None:
        remedy = "Shorten its annotations" if "Too long" in error.message else "Let the controller update it"
        message = (
            f"The state of the work cannot be recorded on PVC {claim.name}: {error.message.rstrip('. '):.700}. "
            f"{remedy}, and the work goes on by itself."
        )
        super().__init__(message)
        self.claim, self.why = claim, Why("ErrUpdatingClaim", message)


async def update_claim(
    client: Client, claim: Claim, annotations: Mapping[str, str | None], labels: Mapping[str, str] | None = None
) -> Claim:
    try:
        return await client.patch(claim, metadata_patch(claim, annotations=annotations, labels=labels))
    except ApiError as error:
        if isinstance(error, NotFoundError) or not is_refusal(error):
            raise
        raise ClaimUpdateRefusedError(claim, error) from error


def warn(context: Context, claim: Claim, why: Why) -> None:
    """Record a Warning on the claim and its DataVolume, for what the DataVolume's conditions will not show."""
    context.events.warning(claim, *why)
    if (owner := claim.controller) and owner.kind == DataVolume.kind.name:
        volume = DataVolume(metadata=ObjectMeta(namespace=claim.namespace, name=owner.name, uid=owner.uid))
        context.events.warning(volume, *why)
