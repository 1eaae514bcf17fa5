"""Add a sentence embedding to every document in a folder, and write Parquet."""

import argparse
import sys

from curator_exec import CuratorError, Pipeline, Resources
from curator_exec_stages import CsvReader, JsonlReader, ParquetReader, ParquetWriter, TextEmbeddingStage

READERS = {"jsonl": JsonlReader, "parquet": ParquetReader, "csv": CsvReader}
# The stage is the same on every device. Only what a worker reserves differs.
DEVICES = {
    "cpu": Resources(cpus=1),
    "gpu": Resources(cpus=1, gpus=0.5),
    "neuron": Resources(cpus=1, custom={"neuron_cores": 1}),
}


def build_pipeline(args: argparse.Namespace) -> Pipeline:
    embed = TextEmbeddingStage(args.model, text_field=args.text_field, max_tokens=args.max_tokens)
    return Pipeline(
        "embedding",
        stages=[
            # A model is slow for each byte, so small batches are what spreads the work over the workers.
            READERS[args.format](args.input, batch_bytes=args.batch_kb * 1024),
            embed.with_(resources=DEVICES[args.device], num_workers_per_node=args.workers_per_node),
            ParquetWriter(args.output),
        ],
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a file or a folder of documents")
    parser.add_argument("output", help="the folder to write to")
    parser.add_argument("--backend", help="by default auto; `curator-exec backends` lists the others")
    parser.add_argument("--format", choices=READERS, default="jsonl")
    parser.add_argument("--text-field", default="text")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a Hugging Face name or a folder")
    parser.add_argument("--max-tokens", type=int, default=256, help="longer texts are cut (default 256)")
    parser.add_argument("--batch-kb", type=int, default=1024, help="input for each task (default 1024)")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--workers-per-node", type=int, help="by default the backend chooses")
    parser.add_argument("--checkpoint-dir", help="run again with the same folder to skip finished batches")
    parser.add_argument(
        "--explain", metavar="CLUSTER.yaml", help="show the plan for this cluster; run nothing"
    )
    args = parser.parse_args(argv)
    try:
        pipeline = build_pipeline(args)
        if args.explain:
            print(pipeline.explain(args.backend, cluster=args.explain))
            return
        result = pipeline.run(backend=args.backend, checkpoint_dir=args.checkpoint_dir)
    except CuratorError as error:
        sys.exit(getattr(error, "summary", str(error)))
    stats = result.stages["TextEmbeddingStage"]
    no_text, truncated = (int(stats.metrics.get(name, 0)) for name in ("no_text", "truncated"))
    print(f"Wrote {stats.rows_out} rows to {args.output}")
    print(f"{no_text} had no text in {args.text_field!r}; {truncated} were cut to {args.max_tokens} tokens")


if __name__ == "__main__":
    main()
