"""What a study's recipe costs at inference."""

from functools import partial

import torch

from ..config.load import Config
from ..data.batch import collate, to_device
from ..data.dataset import CloudDataset
from ..models import build_model
from .counting import count_macs
from .measuring import Record, attempt, peak_memory, summarise, time_calls

SECONDS = 0.3


def inference_costs(config: Config) -> Record:
    """MACs, median latency and peak memory in float32, for the first validation cloud. Or else an `error`."""
    return attempt(_measure, config)


@torch.no_grad()
def _measure(config: Config) -> Record:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build_model(config.model.to_dict()).to(device).eval()
    batch = to_device(collate([CloudDataset(config.data.val)[0]]), device)
    batch = {key: value for key, value in batch.items() if key not in ("category", "segment")}
    call, memory = partial(model, batch), Record()
    call()  # Kernels compile in the first.
    with peak_memory(device, memory):
        call()
    return {
        "latency_ms": summarise(time_calls(call, device, SECONDS))["median"],
        "peak_bytes": memory["peak_bytes"],
        "macs": sum(count_macs(model, batch).values()),
        "measured_points": len(batch["coord"]),
        "measured_on": torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
    }
