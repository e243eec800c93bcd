"""Tells the extension about Python's types, and lends it the functions for irregular objects and for errors.

A call on plain arrays in plain containers needs none of them but the allocator that `allocator` gives.
"""

from types import SimpleNamespace

import numpy as np

import distcomm._native as _native
from distcomm.dtypes import DTYPES, find_dtype, host_dtype, read_dtype
from distcomm.plan import arguments, reports
from distcomm.tensors import keys, libraries, results, trees
from distcomm.tensors.ragged import Ragged, trusted_ragged
from distcomm.tensors.view import MAX_DIMS, View


def lend_helpers() -> None:
    _native.use_helpers(
        SimpleNamespace(
            ndarray=np.ndarray,
            numpy_scalar=np.generic,
            numpy_dtype=np.dtype,
            ragged=Ragged,
            dtypes=list(DTYPES.values()),
            max_depth=trees.MAX_DEPTH,
            max_dims=MAX_DIMS,
            # These serve the reading of a call.
            adapt=libraries.adapt,
            number_kind=libraries.number_kind,
            find_dtype=find_dtype,
            host_dtype=host_dtype,
            frozen=arguments.frozen,
            # These serve descriptions.
            encode_key=keys.encode_key,
            decode_key=keys.decode_key,
            read_dtype=read_dtype,
            named_tuple=trees.received_tuple,
            # These serve results.
            allocator=libraries.allocator,
            check_not_traced=libraries.check_not_traced,
            mark_written=libraries.mark_written,
            check_size=results.check_size,
            too_large=results.too_large,
            new_offsets=results.new_offsets,
            hold_offsets=results.hold_offsets,
            new_ragged=trusted_ragged,
            rebuild=trees.rebuild,
            # These serve errors.
            view=View,
            container=reports.Container,
            explain=reports.explain,
        )
    )
