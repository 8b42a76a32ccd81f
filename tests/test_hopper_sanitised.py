"""Hopper's own kernels under compute-sanitizer."""

import bisect
import functools
import re
from unittest import mock

import pytest
import sanitised
from descriptors import INSTRUCTION, disassemble
from support import in_teams, needs_hopper

from fla_edu.runtime import launch, replay

pytestmark = [pytest.mark.gpu, needs_hopper]
cases = pytest.mark.parametrize(
    "case", ["gated_delta_raw,bfloat16", "gated_delta_raw,float16", "kda_raw,bfloat16", "gla,bfloat16", "oja,bfloat16"]
)


def kernels_of(case):
    return {f"{'hopper' if 'delta' in case else 'channel'}_{way}_kernel" for way in ("forward", "backward")}


@cases
def test_memcheck(case):
    with in_teams(kernels_of(case)):
        sanitised.run(f"{case},packed")  # compiling is quicker here than under the sanitizer
    done = sanitised.under("memcheck", f"{case},packed")
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[:3000] + done.stderr


@cases
def test_racecheck_finds_nothing_inside_a_team(case):
    """It reports every access that follows a signal, if one thread gave that for a whole team, as Gluon's do. Those
    between teams are the interpreter's to check; it in turn takes each team for one thread."""
    ours = {"channel_forward_kernel"} if "oja" in case else kernels_of(case)
    binaries, compile_one = {}, launch.find_or_compile

    def noted(*arguments, **options):
        binary = compile_one(*arguments, **options)
        binaries[binary.name] = binary
        return binary

    with mock.patch.object(launch, "find_or_compile", noted), mock.patch.object(replay, "MOST", 0), in_teams(ours):
        sanitised.run(f"{case},whole")
    code = {kernel: INSTRUCTION.findall(disassemble(binaries[kernel])) for kernel in ours}
    starts = {kernel: [int(at, 16) for at, _, what, _ in code[kernel] if "MAXREG" in what] for kernel in ours}
    report = sanitised.under("racecheck", f"{case},whole").stdout
    assert "RACECHECK SUMMARY" in report, report[:3000]
    for race in report.split("Race reported between")[1:]:
        first, *others = ((kernel, int(at, 16)) for kernel, at in re.findall(r"access at (\w+)\+0x(\w+)", race))
        assert first[0] in ours, race
        team = functools.partial(bisect.bisect, starts[first[0]])  # each team's code begins by setting its registers
        assert team(first[1]) not in {team(at) for _, at in others}, race
