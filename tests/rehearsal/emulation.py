"""CUDA graphs, emulated on a CPU.

A graph is the list of the operators that were dispatched, with the very tensors and Python numbers that they had. A
replay runs that list, and none of the model's Python. As on a card, a capture changes no state, and it refuses waits
for the device, compilation, and the freeing of another graph. A wait inside one of ATen's operators is not seen.
"""

import gc
import sys
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dm3d_plugin.models import fast_path, graphs
from dm3d_plugin.ops import backend
from dm3d_plugin.training import step

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim, aten.equal,
           aten.bincount, aten.lift_fresh}  # fmt: skip
captures = []


class WaitsAreErrors(TorchDispatchMode):
    ignore_compile_internals = classmethod(lambda cls: True)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        is_indexing = operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_)
        has_mask = is_indexing and any(each is not None and each.dtype == torch.bool for each in arguments[1])
        if operator.overloadpacket in WAITING or has_mask:
            raise RuntimeError(f"called a synchronizing operation, {operator}")
        return self.run(operator, arguments, keywords or {})

    def run(self, operator, arguments, keywords):
        return operator(*arguments, **keywords)


class Graph(WaitsAreErrors):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.faults = [], [], []
        weakref.finalize(self, lambda: captures and captures[0].faults.append("another graph was freed"))

    def run(self, operator, arguments, keywords):
        schema = operator._schema.arguments
        given = dict(zip((each.name for each in schema), arguments, strict=False)) | keywords
        for each in schema:  # BatchNorm's schema does not say that it writes its statistics.
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                written = filter(torch.is_tensor, tree_leaves(given.get(each.name)))
                self.overwritten += [(tensor.data, tensor.detach().clone()) for tensor in written]
        result = operator(*arguments, **keywords)
        if not (operator.is_view or operator.namespace == "profiler" or torch.Tag.inplace_view in operator.tags):
            self.calls.append((operator, *tree_map_only(torch.Tensor, lambda x: x.data, (arguments, keywords, result))))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, arguments, keywords, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capture(graph, *_):
    random_state, compiled = torch.get_rng_state(), counters["stats"]["unique_graphs"]
    captures.append(graph)
    try:
        with graph:
            gc.collect(0) if gc.isenabled() else None  # as may happen at any time
            yield
    finally:
        captures.pop()
        torch.set_rng_state(random_state)
        while graph.overwritten:
            tensor, value = graph.overwritten.pop()
            tensor.copy_(value)
    if counters["stats"]["unique_graphs"] != compiled:
        graph.faults.append("a layer was compiled")
    if graph.faults:
        raise RuntimeError(f"the capture failed: {graph.faults[0]}")


class _Torch:
    """torch, with a card."""

    _stream = SimpleNamespace(wait_stream=lambda other: None)
    _C = SimpleNamespace()
    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        graph=capture,
        Stream=lambda *_: _Torch._stream,
        current_stream=lambda *_: _Torch._stream,
        stream=nullcontext,
        device=nullcontext,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: bool(captures),
    )

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def emulated_card(checks_kernels=False):
    """Yields the patch, for further changes. The kernels are PyTorch's operators here, so their check is optional."""
    with pytest.MonkeyPatch.context() as patch:
        for module in graphs, step:
            patch.setattr(module, "torch", _Torch())
        patch.setattr(graphs, "waiting_for_device", lambda allowed: nullcontext() if allowed else WaitsAreErrors())
        patch.setattr(graphs, "CALLS_BEFORE_CAPTURE", 1)
        patch.setattr(fast_path, "runs_on_kernels", lambda model: True)
        patch.setattr(backend, "_rejections", {})
        patch.setattr(torch, "compile", lambda function, **_: function)
        if not checks_kernels:
            patch.setattr(fast_path.FastPath, "_check_kernels", lambda *_: None)
            patch.setattr(graphs, "gc", SimpleNamespace(**vars(gc) | {"collect": lambda: 0}))  # It takes 0.2 s.
        # Only the CPU's one_hot reads its values, and Numba's loops are hidden from the dispatcher.
        patch.setattr(torch.nn.functional, "one_hot", lambda x, count: (x[..., None] == torch.arange(count)).long())
        for name, module in list(sys.modules.items()):
            if name.startswith("dm3d_plugin") and "use_cpu_loops" in getattr(module, "__dict__", ()):
                patch.setattr(module, "use_cpu_loops", lambda tensor: False)
        yield patch
