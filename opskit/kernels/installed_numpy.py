"""Where NumPy's answers depend on its release or the platform, opskit follows the one installed.

Small calls fall back to it, so any other choice would make a result depend on an array's size.
"""

import numpy as np

RELEASE = tuple(int(part) for part in np.__version__.split(".")[:2])

# Earlier releases let a datetime64 or timedelta64 wrap around.
CHECKS_TIME_OVERFLOW = RELEASE >= (2, 5)
# C leaves both open. Windows has -1 for the first, and Arm saturates where x86 gives NaT.
NONFINITE_EXPONENT = int(np.frexp(np.inf)[1])
with np.errstate(invalid="ignore"):
    OVERFLOWED_TIMEDELTA = int((np.array([2**62], "m8[s]") * 4.0).view(np.int64)[0])
