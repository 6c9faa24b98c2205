"""Runs an export through the C++ loader that TF Serving uses, with no TensorFlow Python.

session_loader.py LIBRARY EXPORT REQUEST.json prints the outputs. The request maps input tensors
to lists of files, and names the float32 output tensors.
"""

import ctypes as c
import json
import struct
import sys
from pathlib import Path

UINT8, STRING, STRING_BYTES = 4, 7, 24


class Output(c.Structure):
    _fields_ = (("operation", c.c_void_p), ("index", c.c_int))


class Session:
    def __init__(self, library, export):
        self.library = library
        self.status, self.graph = self.call("TF_NewStatus"), self.call("TF_NewGraph")
        tags, options = (c.c_char_p * 1)(b"serve"), self.call("TF_NewSessionOptions")
        self.session = self.call(
            "TF_LoadSessionFromSavedModel",
            *(options, None, export.encode(), tags, 1, self.graph, None, self.status),
        )
        self.check()

    def call(self, name, *arguments, returns=c.c_void_p):
        function = getattr(self.library, name)
        function.restype = returns
        result = function(*arguments)
        return c.c_void_p(result) if returns is c.c_void_p else result

    def check(self):
        if self.call("TF_GetCode", self.status, returns=c.c_int):
            sys.exit(self.call("TF_Message", self.status, returns=c.c_char_p).decode())

    def ports(self, names):
        found = []
        for name in names:
            operation, index = name.split(":")
            handle = self.call("TF_GraphOperationByName", self.graph, operation.encode())
            found.append(Output(handle, int(index)))
        return (Output * len(found))(*found)

    def tensor(self, content, shape):
        """Of a list of strings, or of the bytes of uint8 pixels."""
        kind, width = (STRING, STRING_BYTES) if isinstance(content, list) else (UINT8, 1)
        sides, size = (c.c_int64 * len(shape))(*shape), c.c_size_t(width * len(content))
        tensor = self.call("TF_AllocateTensor", kind, sides, len(shape), size)
        data = self.call("TF_TensorData", tensor)
        if kind == UINT8:
            c.memmove(data, content, len(content))
            return tensor
        for row, string in enumerate(content):
            place = c.c_void_p(data.value + STRING_BYTES * row)
            self.call("TF_StringInit", place)
            self.call("TF_StringCopy", place, string, c.c_size_t(len(string)))
        return tensor

    def run(self, feeds, wanted):
        """The bytes of each of the `wanted` tensors."""
        values, results = (c.c_void_p * len(feeds))(*feeds.values()), (c.c_void_p * len(wanted))()
        self.call(
            "TF_SessionRun", self.session, None, self.ports(feeds), values, len(feeds),
            self.ports(wanted), results, len(wanted), None, 0, None, self.status,
        )  # fmt: skip
        self.check()
        return [self.content(c.c_void_p(result)) for result in results]

    def content(self, tensor):
        size = self.call("TF_TensorByteSize", tensor, returns=c.c_size_t)
        return c.string_at(self.call("TF_TensorData", tensor), size)


if __name__ == "__main__":
    session = Session(c.CDLL(sys.argv[1], c.RTLD_GLOBAL), sys.argv[2])
    request = json.loads(Path(sys.argv[3]).read_text())
    feeds = {
        name: session.tensor([Path(file).read_bytes() for file in files], [len(files)])
        for name, files in request["inputs"].items()
    }
    outputs = session.run(feeds, request["outputs"])
    assert not {"tensorflow", "keras", "lface_tf"} & set(sys.modules)
    for data in outputs:
        print("output", json.dumps(struct.unpack(f"{len(data) // 4}f", data)))
