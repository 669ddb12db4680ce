"""Sizes that are near enough to be planned alike."""


def size_class(size: int) -> int:
    """`size` cut to its three leading bits, which takes off less than a fifth."""
    dropped = max(0, size.bit_length() - 3)
    return size >> dropped << dropped
