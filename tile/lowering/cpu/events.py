"""The module around a kernel's code: its two entries, and its calls to the runtime."""

from __future__ import annotations

from tile.ir.core import Op, Region
from tile.ir.types import TileType
from tile.lowering.cpu.pointwise import instructions_for
from tile.lowering.cpu.program import FIRST_PAUSE, WORD_BYTES, Event, State
from tile.lowering.cpu.scratch import ALIGNMENT
from tile.lowering.cpu.vectors import Code, Operand, Vector
from tile.ops.control import If, Loop
from tile.ops.matmul import Mma
from tile.ops.memory import IndexedAccess

EXIT = "exit"  # where a thread goes when no block is left, or the runtime stops it
_MOST_SPINS = 300_000  # about 0.1 ms
_CALL = "call i64 @tell(ptr %state, ptr %runtime, ptr %error"


def module_text(body: str, declarations: str, scratch_bytes: int) -> str:
    """`body` sees `%state` and `%scratch`."""
    size = max(scratch_bytes, ALIGNMENT)
    return f"""
define ptr @start(ptr %words, ptr %runtime) nounwind {{
entry:
%state = alloca [{len(State)} x i64], align {ALIGNMENT}
%error = alloca ptr
store ptr %words, ptr %state
%taken = getelementptr i64, ptr %state, i64 {State.TAKEN}
store i64 0, ptr %taken
%shares = getelementptr i64, ptr %state, i64 {State.SHARES}
store i64 {1 << 32}, ptr %shares
%open = getelementptr i64, ptr %state, i64 {State.IS_OPEN}
store i64 0, ptr %open
%helpers = getelementptr i64, ptr %state, i64 {State.HELPERS}
store i64 0, ptr %helpers
%own_error = call ptr @join(ptr %state, ptr %runtime)
store ptr %own_error, ptr %error
br label %spin
spin:
%spins = phi i64 [0, %entry], [%more_spins, %spin]
%more_spins = add i64 %spins, 1
%working = load atomic i64, ptr %helpers monotonic, align {WORD_BYTES}
%are_working = icmp ne i64 %working, 0
%is_early = icmp ult i64 %spins, {_MOST_SPINS}
%spins_on = and i1 %are_working, %is_early
br i1 %spins_on, label %spin, label %check
check:
%is_open = load atomic i64, ptr %open acquire, align {WORD_BYTES}
%result = load ptr, ptr %error
%is_closed = icmp eq i64 %is_open, 0
br i1 %is_closed, label %done, label %finish
finish:
%has_failed = ptrtoint ptr %result to i64
{_CALL}, i64 {Event.FINISH}, i64 %has_failed, i64 0, i64 0)
br label %check
done:
ret ptr %result
}}

define ptr @join(ptr %state, ptr %runtime) noinline nounwind {{
entry:
%error = alloca ptr
store ptr null, ptr %error
%scratch = call ptr @aligned_alloc(i64 {ALIGNMENT}, i64 {size})
%is_refused = icmp eq ptr %scratch, null
br i1 %is_refused, label %refused, label %granted
refused:
{_CALL}, i64 {Event.NO_MEMORY}, i64 {size}, i64 0, i64 0)
br label %done
granted:
call void @work(ptr %state, ptr %runtime, ptr %error, ptr %scratch)
call void @free(ptr %scratch)
br label %done
done:
%result = load ptr, ptr %error
ret ptr %result
}}

define internal void @work(ptr %state, ptr %runtime, ptr %error, ptr align {ALIGNMENT} %scratch)
    nounwind "min-legal-vector-width"="512" {{
entry:
{body}
ret void
}}

; What the runtime answers. If it raises, the answer is -1 and `error` takes the exception.
define internal i64 @tell(ptr %state, ptr %runtime, ptr %error, i64 %event, i64 %a, i64 %b, i64 %c)
    cold noinline nounwind {{
entry:
%type = alloca ptr
%traceback = alloca ptr
%open = getelementptr i64, ptr %state, i64 {State.IS_OPEN}
%gil = call i32 @PyGILState_Ensure()
store atomic i64 1, ptr %open monotonic, align {WORD_BYTES}
%object = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %runtime, ptr @format, ptr %state, i64 %event, i64 %a, i64 %b, i64 %c)
%has_raised = icmp eq ptr %object, null
br i1 %has_raised, label %raised, label %returned
raised:
%earlier = load ptr, ptr %error
call void @PyErr_Fetch(ptr %type, ptr %error, ptr %traceback)
call void @PyErr_NormalizeException(ptr %type, ptr %error, ptr %traceback)
%its_type = load ptr, ptr %type
%its_traceback = load ptr, ptr %traceback
call void @Py_DecRef(ptr %its_type)
call void @Py_DecRef(ptr %its_traceback)
call void @Py_DecRef(ptr %earlier)
call void @PyGILState_Release(i32 %gil)
ret i64 -1
returned:
%answer = call i64 @PyLong_AsLongLong(ptr %object)
call void @Py_DecRef(ptr %object)
call void @PyGILState_Release(i32 %gil)
ret i64 %answer
}}

@format = private constant [6 x i8] c"LLLLL\\00"
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare i64 @PyLong_AsLongLong(ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare void @Py_DecRef(ptr)
{declarations}
!0 = distinct !{{!0}}
"""


class Events:
    def __init__(self, code: Code) -> None:
        self._code, self._allowance = code, code.stack(WORD_BYTES)
        self._allowance.store(code.constant(FIRST_PAUSE))

    def tell(self, event: Event, *numbers: Operand) -> Vector:
        code = self._code
        operands = ", ".join(str(code.index(each)) for each in (event, *numbers, 0, 0, 0)[:4])
        answer = code.effect("i64", 1, f"{_CALL}, {operands})")
        code.jump_if(answer < 0, EXIT)
        return answer

    def account_for(self, region: Region) -> None:
        """Count one run of a region, and pause if this thread has used up its allowance."""
        left = self._allowance.load("i64") - _work_of(region, self._code.processor.lanes)
        self._allowance.store(left)
        self._code.when(left < 0, lambda: self._allowance.store(self.tell(Event.PAUSE)))


def _work_of(region: Region, lanes: int) -> int:
    """Roughly the instructions that a region takes. Its loops account for themselves."""
    return 1 + sum(_work_of_op(op, lanes) for op in region.ops)


def _work_of_op(op: Op, lanes: int) -> int:
    if isinstance(op, If):
        return max(_work_of(arm, lanes) for arm in op.regions)
    values = [] if isinstance(op, Loop) else [*op.operands, *op.results]
    size = max((x.type.size for x in values if isinstance(x.type, TileType)), default=0)
    if isinstance(op, Mma):
        return 1 + op.result.tile_type.size * op.a.shape[-1] // lanes
    return (
        size if isinstance(op, IndexedAccess) else (1 + size // lanes) * instructions_for(op, lanes)
    )
