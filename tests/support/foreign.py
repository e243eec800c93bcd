import ctypes

_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Versioned(ctypes.Structure):
    """The start of DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class Foreign:
    """A tensor of a library that distcomm does not know: it offers DLPack and nothing else.

    `fields` overwrite those of the capsules that it exports.
    """

    def __init__(self, array, versioned=True, **fields):
        self._array, self._versioned, self._fields = array, versioned, fields

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options if self._versioned else {"stream": options.get("stream")})
        for name, value in self._fields.items():
            setattr(_Versioned.from_address(_pointer(capsule, b"dltensor_versioned")), name, value)
        return capsule

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
