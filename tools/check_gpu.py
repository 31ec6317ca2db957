"""Runs all the checks and measurements that need a GPU, in under 9 minutes, and writes report.json.

    python tools/check_gpu.py --data DIR --out DIR

Each stage has its own processes and time limit, and enters the report as it ends. If one fails, the exit status is 1.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path[0] = str(ROOT)

from dm3d_plugin.config.load import read_config, shipped_configs
from dm3d_plugin.errors import InputError

DM3D = ["-m", "dm3d_plugin"]
GPU_TESTS = ["tests/training/test_fast_step.py", "tests/ops", "tests/models"]
TRAINING = ["epoch=14", "eval_interval=14", "optimizer.lr=1e-3", "scheduler.warmup_epochs=1", "compile=True"]
LOWEST_SCORE = 0.82  # instance mIoU
MEMORY_OF_A_JOB = 5 << 30
Record = dict[str, Any]


class Job(NamedTuple):
    name: str
    words: list[Any]  # after `python`
    result: Path | None = None  # a JSON file that it writes


def tests(arguments: argparse.Namespace) -> list[Job]:
    workers = ["--numprocesses", arguments.jobs] if find_spec("xdist") and arguments.jobs > 1 else []
    chosen = ["tests/ops/test_neighbour_max.py", "-k", "nan and torch"] if arguments.tiny else GPU_TESTS
    # Compiling for other cards needs no GPU.
    return [
        Job(
            "pytest",
            ["-m", "pytest", "-q", "--deselect", "tests/ops/test_backend.py::test_every_kernel", *workers, *chosen],
        )
    ]


def presets(arguments: argparse.Namespace) -> list[Job]:
    return [Job(name, [*DM3D, "doctor", "--config", name]) for name in arguments.presets or distinct_presets()]


def distinct_presets() -> list[str]:
    """The shipped configs with a model of ours, but for the ablations and for repeats of one backbone and batch."""
    found: dict[str, str] = {}
    for name, path in shipped_configs().items():
        with suppress(InputError):  # It needs Pointcept, which is absent.
            config = read_config(path)
            backbone = config["model"].get("backbone", {})
            is_ours = config["model"]["type"].startswith("DM3D") or name == "scannet"
            if is_ours and backbone.get("type", "").startswith("DM3D-") and not name.startswith("ablations/"):
                found.setdefault(repr([backbone, config["batch_size"]]), name)
    return list(found.values())


def _benchmark(arguments: argparse.Namespace, name: str, *words: Any) -> Job:
    path = arguments.out / f"{name}.json"
    return Job(name, [*DM3D, "benchmark", *words, "--seconds", 0 if arguments.tiny else 0.5, "--json", path], path)


def benchmarks(arguments: argparse.Namespace) -> list[Job]:
    if arguments.tiny:
        return [_benchmark(arguments, "steps", "demo", "--points", 64, "--batch-size", 2, "--only", "training")]
    models = "modelnet40", "scanobjectnn_hardest", "shapenetpart", "shapenetpart_plus"
    return [
        _benchmark(arguments, "steps", *models, "--only", "training"),
        _benchmark(arguments, "inference", "modelnet40", "--only", "inference", "--batch-size", 32, 1),
        _benchmark(arguments, "scan", "--ops", "scan", "--backends", "triton", "mamba-ssm"),
    ]


def training(arguments: argparse.Namespace) -> list[Job]:
    out = arguments.out / "training"
    words = [ROOT / "tools/train.py", "--data", arguments.data, "--out", out, "--overwrite"]
    if arguments.tiny:
        words += ["--config", "shapenetpart_small", "--options", "epoch=1", "batch_size=2", "augment.0.count=64"]
    else:
        words += ["--config", ROOT / "configs/dm3d/shapenetpart.py", "--engine", "pointcept", "--options", *TRAINING]
    return [Job("shapenetpart", words, out / "metrics.json")]


def scene(arguments: argparse.Namespace) -> list[Job]:
    words = ["scannet_small", "--points", 300] if arguments.tiny else ["scannet", "ptv3"]
    return [_benchmark(arguments, "scene", *words, "--only", "inference", "training")]


class Stage(NamedTuple):
    jobs: Callable[[argparse.Namespace], list[Job]]
    seconds: int
    side_by_side: bool = False


STAGES = {
    "tests": Stage(tests, 130),
    "presets": Stage(presets, 170, side_by_side=True),
    "benchmarks": Stage(benchmarks, 170),
    "training": Stage(training, 200),
    "scene": Stage(scene, 80),
}
ALL_SECONDS = 530


def run_job(job: Job, log: Path, deadline: float, threads: int | None) -> Record:
    words, start = [str(word) for word in job.words], time.monotonic()
    record: Record = {"command": " ".join(["python", *words]), "status": "out of time"}
    if start >= deadline:
        return record
    if job.result:
        job.result.unlink(missing_ok=True)
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if threads:
        environment |= {"OMP_NUM_THREADS": str(threads), "TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
    with log.open("wb") as output:
        streams: Record = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(
            [sys.executable, *words], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        try:
            record["status"] = "failed" if process.wait(deadline - start) else "passed"
        except subprocess.TimeoutExpired:
            pass
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    lines = log.read_text(errors="replace").strip().splitlines()
    record["seconds"] = round(time.monotonic() - start, 1)
    if job.result and job.result.is_file():
        record["result"] = json.loads(job.result.read_text())
    if "result" not in record or record["status"] != "passed":
        record["output"] = lines[-1 if record["status"] == "passed" else -20 :]
    return record


def shortfall(result: Record, tiny: bool) -> str | None:
    """What is wrong with the result of a job that ended well."""
    for record in result.get("results", [result]):
        for layer, verdict in record.get("self_check", {}).items():
            if not verdict.startswith("passed"):
                return f"{layer}: {verdict}"
        if "error" in record and record.get("subject") != "ptv3" and record.get("backend") != "mamba-ssm":
            return record["error"]
    if not tiny and result.get("instance_miou", 1) < LOWEST_SCORE:
        return f"the instance mIoU is below {LOWEST_SCORE}"
    return None


def run_stage(name: str, arguments: argparse.Namespace, end: float) -> dict[str, Record]:
    stage = STAGES[name]
    jobs, deadline = stage.jobs(arguments), min(end, time.monotonic() + stage.seconds * arguments.time_factor)

    def run(job: Job) -> Record:
        log = arguments.out / f"{name}-{job.name.replace('/', '-')}.log"
        record = run_job(job, log, deadline, 1 if stage.side_by_side or name == "tests" else None)
        if record["status"] == "passed" and (reason := shortfall(record.get("result", {}), arguments.tiny)):
            record |= {"status": "failed", "reason": reason}
        print(f"{name:<11} {job.name:<28} {record['status']} ({record.get('seconds', 0):.0f} s)", flush=True)
        return record

    with ThreadPoolExecutor(arguments.jobs if stage.side_by_side else 1) as pool:
        return dict(zip((job.name for job in jobs), pool.map(run, jobs), strict=True))


def parse_arguments() -> argparse.Namespace:
    def absolute(text: str) -> Path:
        return Path(text).expanduser().resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=absolute, metavar="DIR", help="ShapeNetPart, for the training stage")
    parser.add_argument("--out", type=absolute, required=True, metavar="DIR", help="for report.json and the logs")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="the others' results stay")
    parser.add_argument("--presets", nargs="+", metavar="CONFIG", help="those to check (default: the shipped ones)")
    parser.add_argument("--jobs", type=int, metavar="N", help="processes side by side (default: by cores and memory)")
    parser.add_argument(
        "--time-factor", type=float, default=1.0, metavar="X", help="on every limit, for a slow machine"
    )
    parser.add_argument("--commit", help="of the code, where git cannot tell")
    parser.add_argument("--tiny", action="store_true", help="try this command itself, at tiny sizes and on any device")
    arguments = parser.parse_args()
    if "training" in arguments.stages and not (arguments.data and arguments.data.is_dir()):
        parser.error("the training stage needs --data, the folder of ShapeNetPart")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    end = time.monotonic() + ALL_SECONDS * arguments.time_factor
    import torch

    from dm3d_plugin.benchmark.report import describe_machine, write_json

    has_gpu = torch.cuda.is_available()
    if not (has_gpu or arguments.tiny):
        sys.exit("There is no GPU. To try this command without one, add --tiny.")
    memory = torch.cuda.get_device_properties(0).total_memory if has_gpu else 0
    arguments.jobs = arguments.jobs or max(1, min(os.cpu_count() or 1, memory // MEMORY_OF_A_JOB))
    git = "git describe --always --dirty --exclude=*"
    commit = (
        arguments.commit or subprocess.run(git, shell=True, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    )
    path = arguments.out / "report.json"
    report = json.loads(path.read_text()) if path.is_file() else {"stages": {}}
    if "stages" not in report:
        sys.exit(f"{path} is not this command's report. Name another --out.")
    report["machine"] = describe_machine(torch.device("cuda" if has_gpu else "cpu"))
    write_json(path, report)
    statuses = []
    for name in (name for name in STAGES if name in arguments.stages):
        jobs = run_stage(name, arguments, end)
        statuses += [job["status"] for job in jobs.values()]
        text = json.dumps({"commit": commit, "tiny": arguments.tiny, "jobs": jobs})
        for folder, label in (arguments.out, "OUT"), (arguments.data, "DIR"), (ROOT, "."):  # so that it can be shared
            text = text.replace(str(folder), label) if folder else text
        report["stages"][name] = json.loads(text)
        write_json(path, report)
    print(f"Wrote {path}")
    return int(set(statuses) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
