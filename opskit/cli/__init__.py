"""The commands of `python -m opskit`."""
