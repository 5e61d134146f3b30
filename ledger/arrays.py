"""The type of the index arrays that all layers pass around."""

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]
