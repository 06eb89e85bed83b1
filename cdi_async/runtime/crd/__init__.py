"""CustomResourceDefinitions made from types."""
