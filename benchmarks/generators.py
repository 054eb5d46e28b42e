"""What default training gains over --quick, for a whole data set as one task on a base that learned another.

The base is that of `accuracy.py --sets BASE_SET`. The test images are served in int8 on the CPU.
"""

import argparse

from accuracy import evaluate_version
from dap_serve.engines.engine import create_engine
from dap_serve.inference.snapshot import Snapshot
from dap_training.task import run_training
from datasets import SPLITS, create_parser, get_result, read_joined_tasks
from stacks import create_temporary_stack, get_cache_directory, open_encoder, open_run_stack


def measure_set(arguments: argparse.Namespace, name: str, seed: int) -> dict:
    base, work = open_run_stack(arguments.work, arguments.base_set).base, arguments.work
    index, results = read_joined_tasks(arguments.data, name, arguments.images), {}
    training_engine = create_engine(base, bulk=True, device=arguments.device)
    serving_engine = create_engine(base, "int8", bulk=True, device="cpu")
    for kind in ("quick", "default"):
        result = run_training(
            index,
            base,
            name=name,
            quick=kind == "quick",
            seed=seed,
            device=arguments.device,
            max_minutes=arguments.max_minutes,
            cache=get_cache_directory(work),
            engine=training_engine,
        )
        with create_temporary_stack(base, work) as stack, open_encoder(base, serving_engine, work) as encoder:
            stack.add(result.checkpoint, engine=training_engine)
            results[kind] = evaluate_version([index], Snapshot.from_stack(stack, stack.version), encoder)
    return results | {"gain": results["default"]["accuracy"] - results["quick"]["accuracy"]}


def main() -> None:
    parser = create_parser(__doc__, has_sets=True)
    parser.set_defaults(sets=[name for name in SPLITS if name != "pets"])
    parser.add_argument("--base-set", choices=list(SPLITS), default="pets")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default a GPU, if there is one")
    parser.add_argument("--images", type=int, help="the maximum training images per label; by default all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--max-minutes", type=float, help="for training each generator")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.sets:
            get_result(arguments, f"generators-{name}-seed{seed}", measure_set, arguments, name, seed)


if __name__ == "__main__":
    main()
