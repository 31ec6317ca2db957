"""Compile every kernel that a training step launches, for the given CUDA architectures. Needs no GPU.

python tests/ops/compile_kernels.py 80 90
"""

import inspect
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dm3d_plugin import ops
from dm3d_plugin.models import DeformableMambaBlock, Geometry
from dm3d_plugin.models.embedding import PatchEmbedding
from dm3d_plugin.ops import backend, kernels  # noqa: F401

TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def source_of(kernel, arguments):
    """What Triton would compile for this call, with aligned tensors."""
    signature, constants, aligned = {}, {}, []
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = "*" + TYPES[value.dtype]
            aligned.append(parameter.num)
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
            aligned += [parameter.num] if not parameter.do_not_specialize and value % 16 == 0 else []
    if "constexprs" not in inspect.signature(ASTSource).parameters:  # Triton 3.1
        by_number = [{kernel.arg_names.index(name): v for name, v in each.items()} for each in (signature, constants)]
        return ASTSource(kernel, *by_number)
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    return ASTSource(kernel, signature, constants, {(number,): [["tt.divisibility", 16]] for number in aligned})


def record_launches(work):
    """Run `work` on CPU tensors with the launches left out, and return each distinct one."""
    launches = {}

    def record(kernel, *positional, grid, warmup, **keywords):
        options = {name: value for name, value in keywords.items() if name not in kernel.arg_names}
        arguments = dict(zip(kernel.arg_names, positional, strict=False)) | keywords
        source = source_of(kernel, arguments)
        launches[source.hash()] = source, options

    triton.JITFunction.run = record
    backend.triton_obstacle = lambda *_: None
    with ops.use_backend("triton"):
        work()
    return list(launches.values())


def train_a_block(half, channels=48):
    for sizes, dtype in ([4] * 2, half), ([30, 5], torch.float16):
        packing = ops.Packing.from_sizes(sizes, "cpu")
        own = torch.arange(packing.rows)[:, None].expand(-1, 4)
        geometry = Geometry.from_neighbours(torch.rand(packing.rows, 3), packing, own, own, 4)
        with torch.autocast("cpu", dtype):
            DeformableMambaBlock(channels)(torch.randn(packing.rows, channels), geometry).sum().backward()
    with torch.autocast("cpu", half):
        PatchEmbedding(3, (128, 128, 128), 128)(torch.randn(32, 4, 3)).sum().backward()
        source = torch.randn(packing.rows, 64, requires_grad=True)
        ops.neighbour_max(source, ops.Neighbours.of(own, packing), relative=True).sum().backward()
        ops.weighted_gather(source, ops.Neighbours.of(own, packing), source[:, :4]).sum().backward()
    for size in 1024, 20000:
        ops.farthest_points(torch.rand(size, 3), ops.Packing.uniform(1, size, "cpu"), 8)
    coord, packing = torch.rand(1024, 3), ops.Packing.uniform(1, 1024, "cpu")
    ops.nearest_neighbours(coord, packing, coord, packing, 32)
    ops.ball_neighbours(coord, packing, coord, packing, 4, 0.1)
    ops.grid_conv(coord, torch.ones(27, 3, 3), torch.zeros(1024, 27, dtype=torch.int32))
    ops.ordering.curve_index(coord.int(), "hilbert")


if __name__ == "__main__":
    for architecture in sys.argv[1:]:
        half = torch.bfloat16 if int(architecture) >= 80 else torch.float16  # as training chooses
        for source, options in record_launches(partial(train_a_block, half)):
            compiled = triton.compile(source, target=GPUTarget("cuda", int(architecture), 32), options=options)
            print(f"sm_{architecture}", source.fn.__module__, source.fn.__name__, len(compiled.asm["cubin"]))
