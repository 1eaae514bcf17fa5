"""Embed the images in WebDataset shards, drop those that show the same thing, and write shuffled shards of equal size.

It needs the extras images, torch and semantic.
"""

import argparse
import sys

from curator_exec import CuratorError, Pipeline, StageError
from curator_exec_stages import (
    ImageEmbeddingStage,
    Reshard,
    SemanticDedup,
    Shuffle,
    WebDatasetReader,
    WebDatasetWriter,
)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a folder of tars, or a range such as 'shards/{000..099}.tar'")
    parser.add_argument("output", help="the folder for the new tars")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the hub, or a folder")
    parser.add_argument(
        "--threshold", type=float, default=0.95, help="the cosine at which two images are copies"
    )
    parser.add_argument("--samples-per-shard", type=int, default=1000)
    parser.add_argument("--backend", help="multiprocess, ray_data, ray_actor_pool, xenna or local")
    parser.add_argument("--checkpoint-dir", help="lets a second run skip the shards that are embedded")
    args = parser.parse_args(arguments)

    stages = [
        WebDatasetReader(
            args.input, prefix_keys=True
        ),  # Keys may repeat from tar to tar, and tars are mixed below.
        ImageEmbeddingStage(args.model, image_field=None),  # Each sample's image, whatever its extension.
        SemanticDedup(threshold=args.threshold),
        Shuffle(),
        Reshard(rows=args.samples_per_shard),
        WebDatasetWriter(args.output),
    ]
    result = Pipeline("curate_shards", stages).run(backend=args.backend, checkpoint_dir=args.checkpoint_dir)
    for failure in result.failures:
        print(failure.error)
    copies = sum(result.stages["SemanticDedup"].drops.values())
    print(f"{copies} copies removed, {len(result.outputs)} shards written, {len(result.failures)} failures")


if __name__ == "__main__":
    try:
        main()
    except CuratorError as error:
        sys.exit(error.summary if isinstance(error, StageError) else str(error))
