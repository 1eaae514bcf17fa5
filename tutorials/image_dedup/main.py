"""Remove exact and near duplicates from a folder of images or WebDataset tars."""

import argparse
import sys
from pathlib import Path

from curator_exec import CuratorError, Pipeline, StageError
from curator_exec_stages import (
    ImageDuplicatesFinder,
    ImageDuplicatesRemovalStage,
    ImageReader,
    WebDatasetWriter,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a folder of images or tars; it is only read")
    parser.add_argument("output", type=Path, help="gets duplicates/ (Parquet) and images/ (tars)")
    parser.add_argument("--backend", help="by default auto; `curator-exec backends` lists the others")
    parser.add_argument("--max-distance", type=int, default=8, help="0 to 12; lower is stricter")
    parser.add_argument("--prefix-ids", action="store_true", help="for tars whose keys repeat")
    args = parser.parse_args()
    if args.output.resolve().is_relative_to(Path(args.input).resolve()):
        parser.error("choose an output folder outside the input, or a rerun would read its own tars")

    reader = ImageReader(args.input, prefix_ids=args.prefix_ids)
    ids = args.output / "duplicates"
    finder = ImageDuplicatesFinder(ids, max_distance=args.max_distance)
    found = Pipeline("find_duplicates", [reader, finder]).run(backend=args.backend)
    for failure in found.failures:
        print(failure.error)

    # Each worker holds every id in memory, so one to a node is enough.
    removal = ImageDuplicatesRemovalStage(ids).with_(name="remove", num_workers_per_node=1)
    writer = WebDatasetWriter(args.output / "images")
    rows = Pipeline("remove_duplicates", [reader, removal, writer]).run(backend=args.backend).stages["remove"]
    print(
        f"{rows.rows_in} images, {rows.rows_in - rows.rows_out} duplicates removed, "
        f"{rows.rows_out} kept ({len(found.failures)} unreadable)"
    )


if __name__ == "__main__":
    try:
        main()
    except CuratorError as error:
        sys.exit(error.summary if isinstance(error, StageError) else str(error))
