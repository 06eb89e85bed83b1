"""Disks in vSphere: its API says which file and which ranges to read, and nbdkit reads them with VMware's VDDK."""
