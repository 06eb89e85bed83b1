"""CustomResourceDefinitions made from types."""

from cdi_async.runtime.objects import Kind

CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", namespaced=False)
