"""Back-end choice, and the interpreter's promise to leave the process as it was."""

import os

import pytest
import torch
import triton
import triton.language as tl
from support import SMALL, assert_same, in_a_new_process, recording
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder

from fla_edu.contract import inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops.decay import scan
from fla_edu.runtime.interpreter import interpreting

pytestmark = pytest.mark.oldest
CHECK = """
import torch
from fla_edu.contract import catalogue, compare, inputs
op = catalogue.OPERATORS["simple_gla"]
x = inputs.draw(op, inputs.Shape(1, 70, 1, 16, 16), torch.bfloat16, "cpu")
"""


@pytest.mark.parametrize("variable", ["0", "1"])
def test_the_interpreter_whatever_came_before(variable):
    printed = in_a_new_process(
        f"import triton\n{CHECK}\nprint(max(compare.errors(op, x, 'triton').values()))", TRITON_INTERPRET=variable
    )
    assert 0 < float(printed) < 1e-2


def test_auto_on_the_cpu_is_pytorch():
    op = OPERATORS["retention"]
    with recording() as launches:
        op(inputs.draw(op, SMALL, torch.float32, "cpu"))
    assert launches == []


@triton.jit
def failing(x):
    tl.store(x + tl.arange(0, 3), 0)  # not a power of two


def test_the_process_is_left_as_it_was():
    def snapshot():
        places = tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.constexpr, triton.JITFunction, scan
        return [dict(vars(place)) for place in places], dict(os.environ)

    op = OPERATORS["simple_gla"]
    x = inputs.draw(op, SMALL, torch.bfloat16, "cpu")
    before = snapshot()
    op(x, backend="triton")
    with pytest.raises(Exception, match="power of 2"), interpreting():
        failing[(1,)](torch.zeros(4))
    assert snapshot() == before


@triton.jit
def square(x, y):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + at)
    tl.store(y + at, tl.dot(tile, tile).to(tl.bfloat16) + tile * tile)


def test_bfloat16_arithmetic_is_right_and_rounds_to_nearest():
    x = torch.randint(-100, 100, (16, 16)).bfloat16()  # whole numbers, so that float32 sums are exact
    y = torch.empty_like(x)
    with interpreting():
        square[(1,)](x, y)
    assert torch.equal(y, (x.float() @ x.float()).bfloat16() + x * x)


TENTH = tl.constexpr(0.1)


@triton.jit
def mixture(x, y, out):
    """Each program stores the same rows. All but the first take the interpreter's shortcuts."""
    t = tl.arange(0, 16)
    at = t[:, None] * 16 + t[None, :]
    a, b = tl.load(x + at), tl.load(y + 255 + (0 - at))
    wide = b.to(tl.float32)
    rows = (
        a + b, a - b, a * b, a % b, a < b, a >= b, a == b, 3 - a, 0.1 * a, a + 7, a > 1e-50, (a > 0) & (b != 2),
        (a > 0) + (b > 0), (at - 99) // 7, (at - 99) % 7, at.to(tl.int64) * 99999 * at, tl.where(a <= b, a, b),
        tl.where(a > b, 0.1, b), a.to(b.dtype), tl.cast(a, tl.int32), tl.dot(wide, wide, wide), tl.dot(wide, wide),
        tl.where(a > 0, TENTH * wide, 1.0), (at - 99) >> 2, at ^ 5,
    )  # fmt: skip
    for n in tl.static_range(25):
        tl.store(out + (tl.program_id(0) * 25 + n) * 256 + at, rows[n].to(tl.float32))


@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("second", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_the_shortcuts_give_what_triton_does(first, second, monkeypatch):
    if torch.bfloat16 in (first, second) and not hasattr(InterpreterBuilder, "get_bf16"):
        pytest.skip("this Triton's interpreter has no bfloat16 constants")

    def run():
        out = torch.empty(2, 25, 256)
        with interpreting():
            mixture[(2,)](x, y, out)
        return dict(enumerate(out[1]))

    x, y = torch.linspace(-40, 50, 256).to(first), torch.linspace(1, 9, 256).to(second)
    got = run()
    monkeypatch.setenv("FLA_EDU_FAST_INTERPRETER", "0")
    assert_same(got, run())


@pytest.mark.parametrize(("switch", "through_triton"), [("1", False), ("0", True)])
def test_the_shortcuts_have_an_off_switch(switch, through_triton, monkeypatch):
    monkeypatch.setenv("FLA_EDU_FAST_INTERPRETER", switch)
    x, products, original = torch.ones(16, 16), [], TritonSemantic.dot
    with interpreting():
        square[(1,)](x, x.clone())
        monkeypatch.setattr(TritonSemantic, "dot", lambda *args: products.append(args) or original(*args))
        square[(1,)](x, x.clone())
    assert bool(products) == through_triton


def test_nothing_of_triton_is_first_imported_under_the_patches():
    """It would keep the interpreter's stand-ins for good: the compiler, for one, would then ignore `static_assert`."""
    printed = in_a_new_process(f"""
import sys
import fla_edu.runtime.interpreter
{CHECK}
before = set(sys.modules)
for op in map(catalogue.OPERATORS.get, ["simple_gla", "based", "oja", "path"]):
    compare.errors(op, inputs.draw(op, inputs.Shape(1, 5, 1, 4, 4), torch.bfloat16, "cpu"), "triton")
print([name for name in set(sys.modules) - before if name.startswith("triton")])
""")
    assert printed == "[]\n"


TEN = tl.constexpr(10)


@triton.jit
def constant_first(out):
    t = tl.arange(0, 4)
    tl.store(out + t, (TEN - t).to(tl.float32) + tl.where(t < TEN * t, 0.5, 0.0))


def test_a_constant_on_the_left_of_a_tile_gives_a_tile():
    out = torch.zeros(4)
    with interpreting():
        constant_first[(1,)](out)
    assert out.tolist() == [10, 9.5, 8.5, 7.5]
