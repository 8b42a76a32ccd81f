"""Find, without a GPU, the miscompilation that has given wrong results on Hopper.

A tensor-core instruction reads shared memory through a 64-bit descriptor, whose upper half is a constant. The ptxas in
Triton 3.6 sometimes adds that constant to a register that it forgot to clear. This follows constants through the
uniform registers of a binary, and reports each instruction whose descriptor is not one.
"""

import re
import subprocess
import tempfile

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+)\s*(.*?)\s*;")


def disassemble(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def _value(known, operand, half=0):
    """None if it is not a constant. `half` is 1 for the upper half of a pair."""
    if operand == "URZ":
        return 0
    if register := re.fullmatch(r"(-?)(U?R)(\d+)", operand):
        value = known.get(f"{register[2]}{int(register[3]) + half}")
        return value if value is None or not register[1] else ~value & 0xFFFFFFFF
    return 0 if operand == "RZ" or half else int(operand, 16) & 0xFFFFFFFF if "0x" in operand[:3] else None


def _spill(known, name, operands):
    slot, register = operands if name.startswith("STL") else reversed(operands)
    offset, known = int(slot.strip("[]").partition("+")[2] or "0", 16), dict(known)
    for word in range(4 if ".128" in name else 2 if ".64" in name else 1):
        if name.startswith("STL"):
            known[offset + 4 * word] = _value(known, register, word)
        else:
            known[f"R{int(register[1:]) + word}"] = known.get(offset + 4 * word)
    return known


def _execute(known, name, operands):
    """Carries are left out: all that matters is whether a register is a constant."""
    if name.startswith(("STL", "LDL")):
        return _spill(known, name, operands)
    target = re.fullmatch(r"(U?R)(\d+)", next((x for x in operands if not re.match("U?P", x)), ""))
    if not target or name.startswith(("ST", "HGMMA")):
        return known
    sources = [x.removesuffix(".reuse") for x in operands[1:] if not re.match("!?U?P", x)]
    if name.startswith("IMAD.MOV"):
        sources = sources[-1:]
    elif name == "IMAD.U32" and sources[:2] == ["RZ", "RZ"]:
        sources = sources[-1:]
    elif not name.startswith(("UMOV", "MOV", "R2UR", "UIADD3", "IADD3", "ULOP3", "LOP3")):
        sources = ["?"]
    known = dict(known)
    for half in range(2 if ".64" in name or ".WIDE" in name else 1):
        values = [_value(known, x, half) if x != "?" else None for x in sources]
        known[f"{target[1]}{int(target[2]) + half}"] = None if None in values else sum(values) & 0xFFFFFFFF
    return known


def suspects(sass):
    """The addresses of the tensor-core instructions with a descriptor that is not a constant on every path."""
    program = {int(at, 16): (guard, name, rest) for at, guard, name, rest in INSTRUCTION.findall(sass)}
    before, pending = {0: {}}, [0]
    while pending:
        at = min(pending)
        pending.remove(at)
        guard, name, rest = program[at]
        operands = rest.split(", ")
        after = _execute(before[at], name, operands)
        successors = [int(operands[-1], 16)] if name.startswith("BRA") else []
        if guard or len(operands) > 1 or not name.startswith(("BRA", "EXIT", "RET")):
            successors.append(at + 16)
        for successor in set(successors) & program.keys():
            old = before.get(successor, after)
            merged = {key: value for key, value in old.items() if value is not None and after.get(key) is not None}
            if successor not in before or merged.keys() != old.keys():
                before[successor] = merged
                pending += [successor] * (successor not in pending)
    found = []
    for at, (_, name, rest) in program.items():
        if name.startswith("HGMMA") and at in before and not rest.startswith("RZ,"):  # that one only ends a group
            first = int(re.search(r"gdesc\[UR(\d+)\]", rest)[1])
            halves = [first + 3] if rest.split(", ")[1].startswith("R") else [first + 1, first + 3]
            found += [hex(at)] * any(f"UR{n}" not in before[at] for n in halves)
    return found
