"""Disks in oVirt: its engine opens a transfer, and an imageio daemon serves the bytes."""
