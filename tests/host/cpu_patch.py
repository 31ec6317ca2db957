"""Lets the real Pointcept, which calls `.cuda()` everywhere, run on a CPU. Only tests use it.

python cpu_patch.py dm3d ARGUMENTS...      our command
python cpu_patch.py SCRIPT ARGUMENTS...    a script, such as Pointcept's tools/train.py
"""

import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

sys.path[0] = str(Path(__file__).resolve().parents[2])


def patch_torch():
    zeros, histc, ddp_init = torch.zeros, torch.histc, torch.nn.parallel.DistributedDataParallel.__init__

    def cpu_zeros(*arguments, device=None, **keywords):
        return zeros(*arguments, device="cpu" if device == "cuda" else device, **keywords)

    def cpu_ddp_init(self, module, device_ids=None, output_device=None, **keywords):
        ddp_init(self, module, **keywords)

    torch.Tensor.cuda = torch.UntypedStorage.cuda = lambda self, *_, **__: self
    torch.zeros = cpu_zeros
    torch.histc = lambda values, *arguments, **keywords: histc(values.float(), *arguments, **keywords).to(values.dtype)
    torch.nn.parallel.DistributedDataParallel.__init__ = cpu_ddp_init


def patch_launcher():
    """Pointcept's launcher runs as it is, but sees two GPUs and gets gloo, on loopback, when it asks for NCCL."""
    launcher = import_module("pointcept.engines.launch")
    gpus = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, set_device=lambda index: None)
    launcher.torch = import_module("dm3d_plugin.host.launch").torch = SimpleNamespace(cuda=gpus)
    launcher.dist = SimpleNamespace(
        init_process_group=lambda backend, **keywords: dist.init_process_group("gloo", **keywords),
        new_group=dist.new_group,
    )
    start = partial(torch.multiprocessing.start_processes, start_method=os.environ.get("START_RANKS_BY", "spawn"))
    launcher.mp = SimpleNamespace(spawn=start)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def main(arguments):
    if arguments[0] == "dm3d":
        return import_module("dm3d_plugin.cli").main(arguments[1:])
    sys.argv = arguments
    # Not runpy: spawned ranks must find this module as __main__, to be patched too.
    exec(Path(arguments[0]).read_text(), {"__name__": "__main__", "__file__": arguments[0]})


import_module("torch._dynamo")  # It keeps lists of torch's own functions, so it must see them unpatched.
patch_torch()  # at module level, for the spawned ranks too
import_module("dm3d_plugin.host")  # A bare clone cannot be imported otherwise.
patch_launcher()
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
