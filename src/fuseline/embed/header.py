"""The C header of a library, and the name that its functions start with."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fuseline.cpu.launch import descriptors
from fuseline.embed.coverage import Coverage
from fuseline.embed.messages import Tensor
from fuseline.errors import FuselineError
from fuseline.ir.types import NATIVE_DTYPES

# NAME_t or NAME_open would be a name of C's or POSIX's own.
_TAKEN = re.compile(
    r"u?int(_least|_fast)?\d+|u?int(ptr|max)|s?size|ptrdiff|w(char|int)|char\d+|nullptr|max_align|time|timer|clock|clockid"
    r"|off|fpos|l{0,2}div|float|double|[pug]?id|key|mode|dev|ino|nlink|locale|sigset|socklen|pthread|thrd|mtx|cnd|tss"
    r"|sem|shm|mq|iconv|fts|glob|regex|error|stack"
)

_TYPES = """\
#ifndef FSL_TENSOR_DEFINED
#define FSL_TENSOR_DEFINED

/* These are DLPack's DLDevice, DLDataType and DLTensor, field for field. */
typedef struct {{
  int32_t device_type; /* 1 is the CPU, and 0 is taken for that. */
  int32_t device_id;
}} fsl_device;

typedef struct {{
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
}} fsl_dtype;

typedef struct {{
  void *data;
  fsl_device device;
  int32_t ndim;
  fsl_dtype dtype;
  int64_t *shape;
  int64_t *strides; /* In elements. NULL means row-major. */
  uint64_t byte_offset;
}} fsl_tensor;

#ifdef __cplusplus
#define FSL_DTYPE(code, bits) (fsl_dtype{{code, bits, 1}})
#else
#define FSL_DTYPE(code, bits) ((fsl_dtype){{code, bits, 1}})
#endif
{dtypes}

#endif
"""

_HEADER = """\
/* The model in {name}.o, which Fuseline compiled. Link it with -lpthread.
 *
{description}
 */
#ifndef FSL_MODEL_{name}_H
#define FSL_MODEL_{name}_H

#include <stdint.h>

{types}
#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {name}_input_count = {inputs}, {name}_output_count = {outputs} }};

typedef struct {name}_handle {name}_t;

/* 0 threads means every usable core. On failure it gives NULL and sets errno: ENOTSUP if the library has no code for
 * this CPU, ENOMEM or EINVAL. Handles share the weights and the threads. */
{name}_t *{name}_open(int threads);

/* Reads the inputs and fills in the outputs, which are row-major. 0 is success. A call that fails leaves the outputs
 * empty and the handle as it was.
 * {threads} */
int {name}_run({name}_t *model, const fsl_tensor *inputs, fsl_tensor *outputs);

/* Frees the data and shapes of one call's outputs, and empties them. Until then they last, even past a close. */
void {name}_release(fsl_tensor *outputs);

/* What a status means. The text lasts until this thread calls this function again. */
const char *{name}_error(int status);

/* No call on the handle may be under way. NULL is ignored. */
void {name}_close({name}_t *model);

#ifdef __cplusplus
}}
#endif

#endif
"""


def library_name(path: Path) -> str:
    name = path.stem
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise FuselineError(
            f"the library's functions are named after its file, and '{name}' is not a C identifier. "
            "Use only letters, digits and underscores, with no digit first, as in my_model.o"
        )
    if _TAKEN.fullmatch(name):
        raise FuselineError(
            f"the library's functions are named after its file, and {name}_t or {name}_open is a C identifier that "
            f"the system uses. Choose another name, such as {name}_model.o"
        )
    return name


def header(name: str, coverage: Coverage, levels: Sequence[str], operators: Mapping[str, str]) -> str:
    lines = [*_listed("Inputs", coverage.inputs), *_listed("Outputs", coverage.outputs)]
    lines += coverage.warnings
    if coverage.constants:
        lines += ["Compiled in:", *(f"  {key!r} = {value!r}" for key, value in coverage.constants.items())]
    if operators:
        lines += ["Operators to link, each int32_t f(const fsl_tensor *inputs, fsl_tensor *outputs):"]
        lines += [f"  {symbol}, for {kind!r}" for kind, symbol in operators.items()]
    threads = "Many threads may call it at once, on one handle or several."
    if coverage.has_state:
        threads = "The model keeps state in the handle, so calls on one handle take turns. Open another to start anew."
    codes = {
        x.name.upper(): descriptors.type_word(x) >> 32
        for x in sorted(NATIVE_DTYPES, key=lambda x: (x.kind, x.itemsize))
    }
    dtypes = "\n".join(f"#define FSL_{key} FSL_DTYPE({code & 0xFF}, {code >> 8 & 0xFF})" for key, code in codes.items())
    return _HEADER.format(
        name=name,
        description="\n".join(f" * {_as_comment(line)}" for line in (*lines, f"Code for: {', '.join(levels)}")),
        types=_TYPES.format(dtypes=dtypes),
        inputs=len(coverage.inputs),
        outputs=len(coverage.outputs),
        threads=threads,
    )


def _listed(title: str, tensors: Iterable[Tensor]) -> list[str]:
    return [f"{title}:", *(f"  {number}  {x.name!r}  {x}" for number, x in enumerate(tensors))]


def _as_comment(line: str) -> str:
    """Escapes whatever could open or end a comment, make a trigraph, or is not plain text."""
    return re.sub(r"(?<=\*)/|/(?=\*)|(?<=\?)\?|[^ -~]", lambda found: _escaped(ord(found[0])), line)


def _escaped(point: int) -> str:
    return f"\\x{point:02x}" if point < 256 else f"\\x{{{point:x}}}"
