"""The fields of a descriptor, the int64 array that tells a kernel about its operands.

    header     SIZE, SHARE, STRIDED_COPY, SPAN, TEAM, SKIPS, COLUMNS, ROWS, BAND, TRANSPOSE
    each slot  its address, then its mode
    layouts    ITEMSIZE, SWAP, PITCH, RANK, then the extent and stride of each axis, inner first

A mode is one of the three below for an operand that is dense in the order of iteration, and
otherwise the position of its layout.
"""

SIZE = 0  # elements in all
SHARE = 1  # tiles in the run that a thread claims at a time
STRIDED_COPY = 2  # address of the routine that gathers and scatters
SPAN = 3  # elements in a tile, at most what the kernel was compiled for
TEAM = 4  # address of the counters by which threads claim runs
SKIPS = 5  # elements for which a thread leaves out the attempt, kept from block to block
COLUMNS, ROWS = 6, 7  # if not 0, the extents of a block within which each PITCH holds
BAND = 8  # if not 0, the rows that are gone along together, for an input that is transposed
TRANSPOSE = 9  # address of the routine that gathers such an input
SLOTS = 10

DIRECT = 0
BUFFERED = 1  # an output that is also read: stored only once its tile is final
STREAMED = 2  # an output that is stored past the cache, or an input that is prefetched meanwhile

ITEMSIZE = 0
SWAP = 1  # the size of the units whose bytes are reversed, or 0
PITCH = 2  # the bytes from row to row of an array that is used where it lies, or else:
COPIED, TRANSPOSED = 1 << 62, (1 << 62) + 1
RANK = 3
AXES = 4
