"""Prints C that compiles only if src/sys.rs agrees with the ROCm headers on the include path.

usage: check_headers.py PATH_OF_HIP_EXT_H
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

C_TYPES = {
    "c_char": "char",
    "c_int": "int",
    "c_uint": "unsigned",
    "c_ulonglong": "unsigned long long",
    "c_void": "void",
    "u64": "uint64_t",
    "usize": "size_t",
}
RELEASES = {"": "1", "_rocm5": "HIP_VERSION_MAJOR < 6", "_rocm6": "HIP_VERSION_MAJOR >= 6"}
PRELUDE = """
#include <stddef.h>
#include <hip/hip_runtime_api.h>
#if HIP_VERSION_MAJOR >= 6
#include <hsa/hsa_ext_amd.h>
#define memoryType type
#endif
"""


def c_type(rust: str) -> str:
    if rust.startswith("*"):
        kind, target = rust.split(" ", 1)
        return c_type(target) + (" const *" if kind == "*const" else " *")
    return C_TYPES.get(rust, rust)


def holds(claim: str, release: str = "") -> str:
    return f'#if {RELEASES[release]}\n_Static_assert({claim}, "sys.rs");\n#endif'


def has_type(value: str, arguments: str, result: str) -> str:
    listed = ", ".join(map(c_type, arguments.split(", "))) or "void"
    return f"__builtin_types_compatible_p(typeof({value}), {c_type(result)} (*)({listed}))"


def constants(source: str) -> Iterator[str]:
    for name, release, value in re.findall(r"pub const (\w+?)(_rocm\d)?: c_uint = (\w+);", source):
        yield holds(f"{name} == {int(value, 0)}", release)


def aliases(source: str) -> Iterator[str]:
    for name in re.findall(r"pub type (\w+) = \*mut c_void;", source):
        release = "_rocm6" if name == "hipUserObject_t" else ""
        yield holds(f"__builtin_classify_type(({name})0) == __builtin_classify_type(NULL)", release)
    for name, arguments in re.findall(r'pub type (\w+) = unsafe extern "C" fn\((.*)\);', source):
        yield holds(has_type(name, arguments, "void"))


def structs(source: str) -> Iterator[str]:
    for name, body in re.findall(r"^pub struct (\w+) \{(.*?)\}", source, re.MULTILINE | re.DOTALL):
        fields = re.findall(r"pub (\w+): (?:\[u8; (\d+)\]|(\w+)),", body)
        ours = "".join(
            f"char {field}[{size}];" if size else f"{c_type(kind)} {field};"
            for field, size, kind in fields
        )
        yield f"struct our_{name} {{ {ours} }};"
        yield holds(f"sizeof(struct our_{name}) == sizeof({name})")
        for field, _, _ in fields:
            yield holds(f"offsetof(struct our_{name}, {field}) == offsetof({name}, {field})")


def functions(source: str) -> Iterator[str]:
    for table, body in re.findall(
        r"^functions! \{ (\w+):(.*?)\}", source, re.MULTILINE | re.DOTALL
    ):
        for line in body.strip().splitlines():
            found = re.fullmatch(r"(\w+)\((.*)\)(?: -> (.*))?;", line.strip())
            if not found:
                raise SystemExit(f"sys.rs: cannot read {line!r}")
            name, arguments, result = found.groups("c_uint")
            release = "" if table == "Functions" else "_rocm6"
            yield holds(has_type(f"&{name}", arguments, result), release)


def extended_launch(header: Path) -> str:
    """Its declaration as C, since its header is C++."""
    text = header.read_text()
    declaration: str = re.findall(r"hipError_t hipExtModuleLaunchKernel\(.*?\);", text, re.DOTALL)[
        0
    ]
    return re.sub(r"= \w+", "", declaration)


def main() -> None:
    source = (Path(__file__).parent / "src/sys.rs").read_text()
    for items, keyword in [(constants, "pub const "), (aliases, "pub type ")]:
        if len(list(items(source))) != source.count(keyword):
            raise SystemExit(f"sys.rs: cannot read every `{keyword.strip()}`")
    print(PRELUDE + extended_launch(Path(sys.argv[1])))
    for items in [constants, aliases, structs, functions]:
        print("\n".join(items(source)))


if __name__ == "__main__":
    main()
