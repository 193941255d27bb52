"""Compare the memory estimate of `train` with the measured peak of three steps on short pairs.

The estimate is a lower bound. On a CPU the peak is the growth of a new process's resident memory, on Linux.
"""

import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.common import create_parser, print_table
from prefsmith.core.settings.training import TrainSettings
from prefsmith.data.reading import Reader
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.examples import to_examples
from prefsmith.training.memory_estimate import ModelSize, estimate_training_bytes
from prefsmith.training.trainer import train_backbone

CONFIGURATIONS = [("full", "adamw"), ("full", "adafactor"), ("lora", "adamw")]
ROWS = [
    {"prompt": f"What is {index} + 1?", "chosen": str(index + 1), "rejected": "No."} for index in range(6)
]


def get_peak_resident_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_memory(model, settings):
    model_loader = PretrainedModelLoader(model, settings)
    estimate = estimate_training_bytes(ModelSize.from_model_loader(model_loader), settings.tune, settings, 1)
    examples = list(to_examples(Reader(ROWS, settings).iter_valid_rows(print), model_loader.renderer, print))
    initial_bytes = get_peak_resident_bytes()
    with tempfile.TemporaryDirectory() as directory:
        train_backbone(model_loader, examples, [], settings, Path(directory), DistributedContext())
    peak = torch.cuda.max_memory_allocated() or get_peak_resident_bytes() - initial_bytes
    return f"{estimate / 1e9:.2f}", f"{peak / 1e9:.2f}"


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    context = get_context("forkserver")
    context.set_forkserver_preload(["prefsmith.training.trainer", "peft"])
    rows = []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        for tune, optimizer in CONFIGURATIONS:
            settings = TrainSettings(tune=tune, optimizer=optimizer, dtype=arguments.dtype, batch_size=2)
            result = executor.submit(measure_memory, arguments.model, settings).result()
            rows.append([tune, optimizer, *result])
    print_table(["--tune", "--optimizer", "Estimate, GB", "Peak, GB"], rows)


if __name__ == "__main__":
    main()
