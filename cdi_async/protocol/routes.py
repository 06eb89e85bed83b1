"""The paths that uploads are sent to, each as `/<version>/<route>`."""

VERSIONS = ("v1beta1", "v1alpha1")
IMAGE_ROUTES = ("upload", "upload-async", "upload-form", "upload-form-async")
ARCHIVE_ROUTE = "upload-archive"  # Only an upload pod has it: the proxy chooses it by the claim's content type.
