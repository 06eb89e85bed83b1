"""The one version of the wheel, the image, the chart and the CRDs."""

__version__ = "0.2.0"
