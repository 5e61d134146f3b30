"""Keys as numbers, for counting and looking up many of them."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from ledger.arrays import Ints


def hashed(keys: pa.Array | pa.ChunkedArray) -> Ints:
    """63 bits for each key that is not null. Among a billion keys, two are the same in one run out of twenty."""
    texts = keys.drop_null().cast(pa.binary()).to_numpy(zero_copy_only=False)
    return (np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts)) >> np.uint64(1)).astype(np.int64)
