"""The handler that XLA's foreign function interface calls, as machine code.

A call's one attribute is its key. The handler looks for a `Node` of that key and stream, puts the
buffers' addresses among the node's words, and starts the kernel, all without Python. With no node,
an odd address or a failure, it turns to a Python function, which may add a node for the next time.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_void_p
from typing import Any, NamedTuple

from tile.lowering.program import VECTOR_BYTES
from tile.runtime.host import rounding
from tile.runtime.host.machine_code import machine_code_for_this_process
from tile.runtime.host.writer import WORD, HostWriter
from tile.runtime.launch.native import Start
from tile.runtime.terms import Number, Term

MAX_WORDS = 1024  # of a node; the handler copies them to its stack
_BUCKETS = 1024
_API_VERSION = 0, 3
_METADATA_EXTENSION, _UNKNOWN_ERROR = 1, 2


def _struct(**fields: Any) -> Any:
    """Each of XLA's opens with its size and its extensions. We name fields as far as we read."""
    layout = {"struct_size": c_int64, "extension": c_void_p, **fields}
    return type("Struct", (Structure,), {"_fields_": list(layout.items())})


_Buffer = _struct(dtype=c_int32, data=c_int64)
_Buffers = _struct(size=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _struct(size=c_int64, types=c_void_p, names=c_void_p, items=c_void_p)
_Version = _struct(major=c_int32, minor=c_int32)
_NewError = _struct(message=c_char_p, code=c_int32)
_Api = _struct(
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_int64, POINTER(_NewError)),
    unused=c_void_p * 3,
    get_stream=c_void_p,
)
_Frame = _struct(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int32,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


class _Node(Structure):
    """Each of its patches is three words: a word's number, and a `Place` as two byte offsets."""

    _fields_ = [
        (name, c_int64)
        for name in ("next", "key", "stream", "start", "table", "words", "count", "patches", "size")
    ]


class Place(NamedTuple):
    """Which of a call's buffers an array is."""

    is_result: bool
    position: int


class Request(NamedTuple):
    """A call that the machine code leaves to Python."""

    key: int
    stream: int | None  # None on the host
    address_of: Callable[[Place], int]


class Handler:
    def __init__(self, serve: Callable[[Handler, Request], None], *, on_gpu: bool) -> None:
        self._serve, self._on_gpu = serve, on_gpu
        self._buckets, self._lock = (c_int64 * _BUCKETS)(), threading.Lock()
        self._nodes: dict[tuple[int, int], tuple[Start, Any]] = {}
        self._is_closed, self._running = c_int64(0), c_int64(0)
        self._refusal = _NewError(
            ctypes.sizeof(_NewError), None, b"Python is exiting", _UNKNOWN_ERROR
        )
        self._callback = ctypes.CFUNCTYPE(c_int64, POINTER(_Frame), *[c_int64] * 3)(self._in_python)
        self._code = machine_code_for_this_process(self._source())
        self.address = self._code.address

    def close(self) -> None:
        """At exit JAX waits for its work with Python's lock held, so none may need Python then."""
        with self._lock:
            self._is_closed.value = 1
        while self._running.value:
            time.sleep(0.001)

    def has(self, request: Request) -> bool:
        return (request.key, request.stream or 0) in self._nodes

    def add(
        self, request: Request, start: Start, words: Sequence[int], places: dict[int, Place]
    ) -> None:
        """`places` says which words are addresses. Nodes last as long as the process."""
        lists = _Frame.operands.offset, _Frame.results.offset
        patches = [
            number
            for word, place in places.items()
            for number in (word, lists[place.is_result], WORD * place.position)
        ]
        arrays = (c_int64 * len(words))(*words), (c_int64 * len(patches))(*patches)
        key, stream = request.key, request.stream or 0
        with self._lock:
            if len(words) > MAX_WORDS or self.has(request):
                return
            node = _Node(self._buckets[key % _BUCKETS], key, stream, start.address, start.table)
            node.words, node.patches = map(ctypes.addressof, arrays)
            node.count, node.size = len(words), len(places)
            self._nodes[key, stream] = start, (node, arrays)
            self._buckets[key % _BUCKETS] = ctypes.addressof(node)

    def _in_python(self, pointer: Any, key: int, stream: int, status: int) -> int:
        frame = pointer.contents

        def address_of(place: Place) -> int:
            buffers = frame.results if place.is_result else frame.operands
            return int(buffers.items[place.position].contents.data)

        try:
            if status and (failed := self._nodes[key, stream][0].failed):
                failed(status)
            self._serve(self, Request(key, stream if self._on_gpu else None, address_of))
        except BaseException as error:
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            new = _NewError(ctypes.sizeof(_NewError), None, message, _UNKNOWN_ERROR)
            return int(frame.api.contents.create_error(new))
        return 0

    def _source(self) -> str:
        code = HostWriter(1)
        (frame,) = code.parameters
        _answer_about_metadata(code, frame)
        attribute = code.load(
            code.load(frame + _Frame.attributes.offset + _Attributes.items.offset)
        )
        key = code.load(code.load(attribute + WORD))  # a scalar is its dtype and a pointer
        stream = _stream(code, frame) if self._on_gpu else 0

        sets_rounding = not self._on_gpu and os.name == "posix"
        if sets_rounding:
            code.call(
                rounding.address_of("fegetenv"), xla_state := code.buffer(rounding.STATE_BYTES)
            )
            code.call(rounding.address_of("fesetenv"), rounding.default_state())

        def leave(result: Number) -> None:
            if sets_rounding:
                code.call(rounding.address_of("fesetenv"), xla_state)
            code.add_atomically(ctypes.addressof(self._running), -1)
            code.leave(result)

        code.add_atomically(ctypes.addressof(self._running), 1)
        with code.when(code.load(ctypes.addressof(self._is_closed)) != 0):
            create = code.load(code.load(frame + _Frame.api.offset) + _Api.create_error.offset)
            leave(code.call(create, ctypes.addressof(self._refusal)))

        cursor, status, words = code.variable(), code.variable(), code.buffer(WORD * MAX_WORDS)
        search, in_python = code.label(), code.label()

        def field(name: str) -> Term:
            return code.load(node + getattr(_Node, name).offset)

        code.store(cursor, code.load(WORD * (key % _BUCKETS) + ctypes.addressof(self._buckets)))
        code.place(search)
        node = code.load(cursor)
        code.jump(in_python, node == 0)
        code.store(cursor, field("next"))
        code.jump(search, (field("key") != key) | (field("stream") != stream))

        with code.loop(field("count")) as index:
            code.store(words + WORD * index, code.load(field("words") + WORD * index))
        with code.loop(field("size")) as index:
            patch = field("patches") + 3 * WORD * index
            word, buffers, offset = (code.load(patch + WORD * each) for each in range(3))
            buffer = code.load(code.load(frame + buffers + _Buffers.items.offset) + offset)
            address = code.load(buffer + _Buffer.data.offset)
            code.jump(in_python, address & (VECTOR_BYTES - 1))
            code.store(words + WORD * word, address)
        code.store(status, result := code.call(field("start"), words, field("table")))
        with code.when(result == 0):
            leave(0)

        code.place(in_python)
        callback = ctypes.cast(self._callback, c_void_p).value
        leave(code.call(callback, frame, key, stream, code.load(status)))
        return code.text()


def _answer_about_metadata(code: HostWriter, frame: Term) -> None:
    """That extension is its size, its type, the next one, and where the answer goes."""
    extension = code.load(frame + _Frame.extension.offset)
    with (
        code.when(extension != 0),
        code.when(code.load(extension + WORD, 4) == _METADATA_EXTENSION),
    ):
        version = code.load(extension + 3 * WORD) + WORD
        code.store(version, ctypes.sizeof(_Version))
        for part, number in zip((_Version.major, _Version.minor), _API_VERSION, strict=True):
            code.store(version + part.offset, number, 4)
        code.store(version + ctypes.sizeof(_Version), 0, 4)  # it claims no traits
        code.leave(0)


def _stream(code: HostWriter, frame: Term) -> Term:
    question = code.array([4 * WORD, 0, code.load(frame + _Frame.context.offset), 0])
    api = code.load(frame + _Frame.api.offset)
    error = code.call(code.load(api + _Api.get_stream.offset), question)
    with code.when(error != 0):
        code.leave(error)
    return code.load(question + 3 * WORD)
