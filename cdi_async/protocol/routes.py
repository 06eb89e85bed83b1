"""The paths that uploads are sent to. A route's path is `/<version>/<route>`."""

VERSIONS = ("v1beta1", "v1alpha1")
IMAGE_ROUTES = ("upload", "upload-async", "upload-form", "upload-form-async")
ARCHIVE_ROUTE = "upload-archive"  # Only an upload pod has it: the proxy chooses it by the claim's content type.
RESUMABLE_PATH = "/v1beta1/upload-resumable"  # Each upload that is created here gets a path below it.
RESUMABLE_ROUTES = (RESUMABLE_PATH, f"{RESUMABLE_PATH}/{{id:[0-9a-z]*}}")

# The path prefixes that an Ingress or Route has to pass on to the proxy.
PUBLIC_PATHS = (*(f"/{version}/{route}" for version in VERSIONS for route in IMAGE_ROUTES), RESUMABLE_PATH)

# The proxy sends a claim's annotations with each request, percent-encoded, since they may be newer than the pod.
CHECKSUM_HEADER = "Cdi-Checksum"
MEMBER_HEADER = "Cdi-Member"
