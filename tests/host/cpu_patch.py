"""Lets the real Pointcept, which calls `.cuda()` everywhere, run on a CPU. Only tests use it.

    python cpu_patch.py [--ranks N] dm3d ARGUMENTS...      our command
    python cpu_patch.py [--ranks N] SCRIPT ARGUMENTS...    a script, such as Pointcept's tools/train.py

With --ranks, Pointcept's launcher (which insists on NCCL) gives way to one that spawns the ranks with gloo.
"""

import runpy
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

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


def run_rank(rank, ranks, store, worker, arguments):
    import pointcept.utils.comm as comm

    dist.init_process_group("gloo", init_method=f"file://{store}", world_size=ranks, rank=rank)
    comm._LOCAL_PROCESS_GROUP = dist.new_group(list(range(ranks)))
    worker(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def launch_with_gloo(ranks, worker, num_gpus_per_machine=1, num_machines=1, machine_rank=0, dist_url=None, cfg=()):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (ranks, f"{folder}/store", worker, cfg), nprocs=ranks)


def main(arguments):
    import_module("dm3d_plugin.host")  # A bare clone cannot be imported otherwise.
    if arguments[0] == "--ranks":
        for module in ("pointcept.engines.launch", "dm3d_plugin.host.launch"):
            import_module(module).launch = partial(launch_with_gloo, int(arguments[1]))
        arguments = arguments[2:]
    if arguments[0] == "dm3d":
        return import_module("dm3d_plugin.cli").main(arguments[1:])
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


import_module("torch._dynamo")  # It keeps lists of torch's own functions, so it must see them unpatched.
patch_torch()  # at module level, for the spawned ranks too
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
