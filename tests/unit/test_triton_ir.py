"""Reading from a Triton kernel's IR which of its arguments it writes."""

import pytest

pytest.importorskip("torch")

from graphreplay.frameworks.torch.triton_ir import access_modes

SIGNATURE = (
    'tt.func public @k(%a: !tt.ptr<f32> loc("a"(#loc)), %n: i32, %b: !tt.ptr<f32> {tt.divisibility = 16 : i32}) {'
)
LOOP = """%last:2 = scf.for %i = %zero to %n step %one iter_args(%p = %a, %sum = %x) -> (!tt.ptr<f32>, f32)  : i32 {
  %next = tt.addptr %p, %one : !tt.ptr<f32>, i32
  scf.yield %next, %sum : !tt.ptr<f32>, f32
}"""
STORE = "tt.store {}, %x : !tt.ptr<f32>".format


def modes_of(*lines):
    return access_modes("\n".join(['#loc = loc("f.py":1:0)', "module {", SIGNATURE, *lines, "tt.return", "}", "}"]))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["%x = tt.load %a : !tt.ptr<f32>", STORE("%b")], "r w"),
        (["%0 = tt.atomic_rmw fadd, acq_rel, gpu, %a, %x, %true : (!tt.ptr<f32>, f32, i1) -> f32"], "w r"),
        (["%q = arith.select %c, %a, %b : !tt.ptr<f32>", STORE("%q")], "w w"),
        ([LOOP, STORE("%last#0")], "w r"),
        ([LOOP, "%q = tt.addptr %b, %n : !tt.ptr<f32>, i32", STORE("%q")], "r w"),
        (["cf.br ^bb1(%b : !tt.ptr<f32>)", "^bb1(%q: !tt.ptr<f32>):  // pred: ^bb0", STORE("%q")], "r w"),
        (['tt.assert %c, "tt.store %a : !tt.ptr<f32>" : i1', STORE("%b")], "r w"),
    ],
)
def test_a_store_is_followed_back_to_its_arguments(lines, expected):
    first, second = expected.split()
    assert modes_of(*lines) == [first, "", second]


@pytest.mark.parametrize(
    "line",
    [
        "%q = tt.int_to_ptr %x : i64 -> !tt.ptr<f32>",
        "%x = tt.ptr_to_int %a : !tt.ptr<f32> -> i64",
        "%q = tt.load %c : !tt.ptr<!tt.ptr<f32>>",
        '%x = tt.elementwise_inline_asm "st.u32 [$1], 0;" {pure = true} %y : i64 -> i32',
        '%x = tt.extern_elementwise %y {pure = false, symbol = "pure = true"} : (i64) -> i32',
        "tt.call @helper(%n) : (i32) -> ()",
        'tt.print "x" {hex = false} : %n : i32',
        "scf.while : () -> () {",
        "tt.descriptor_store %d[%n], %x : !tt.tensordesc<tensor<8xf32>>, tensor<8xf32>",
        "%x = tt.added_in_a_later_release %n : i32",
        "}) : (tensor<8x!tt.ptr<f32>>) -> !tt.ptr<f32>",
    ],
)
def test_what_could_hide_a_write_leaves_it_open(line):
    assert modes_of(line, STORE("%b")) is None
