"""Reading what a schedule puts within its collectives."""

from jspec.benchmark.hlo import Program

TEXT = """
%fused (a: f32[8,8]) -> f32[8,8] {
  %a = f32[8,8] parameter(0)
  ROOT %dot = f32[8,8] dot(%a, %a)
}

%wrapped (b: f32[8,8]) -> f32[8,8] {
  %b = f32[8,8] parameter(0)
  ROOT %exchange = f32[8,8] all-to-all(%b), metadata={op_name="jit(f)/over_expert/all_to_all"}
}

ENTRY %main (x: f32[8,8]) -> f32[8,8] {
  %x = f32[8,8] parameter(0)
  %send = (f32[8,8], f32[8,8]) collective-permute-start(%x), metadata={op_name="jit(f)/over_pipeline/ppermute"}
  %product = f32[8,8] fusion(%x), calls=%fused
  %swap = ((f32[8,8]), f32[8,8]) async-start(%x), calls=%wrapped
  %sent = f32[8,8] collective-permute-done(%send)
  %swapped = f32[8,8] async-done(%swap)
  %sum = f32[8,8] all-reduce-start(%x), backend_config={"is_sync":true}
  %library = f32[8,8] custom-call(%x, %x), custom_call_target="__cublas$gemm"
  ROOT %summed = f32[8,8] all-reduce-done(%sum)
}
"""


def test_what_lies_within_each_collective():
    overlaps = Program(TEXT).overlaps()
    assert [(x.axis, x.kind) for x in overlaps] == [
        ("pipeline", "collective-permute"),
        ("expert", "all-to-all"),
        ("?", "all-reduce"),
    ]
    assert [[i.name for i in x.between] for x in overlaps] == [["product", "swap"], ["sent"], []]
    assert [[i.name for i in x.products] for x in overlaps] == [["product"], [], []]
