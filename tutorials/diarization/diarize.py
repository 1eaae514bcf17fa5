"""Find who speaks when in a folder of recordings, write RTTM files, and score them against references."""

import argparse
import json
import sys
from pathlib import Path

from curator_exec import CuratorError, Pipeline
from curator_exec_stages import AudioReader, ClusteringDiarizer, DiarizationScorer, RttmWriter


def build_pipeline(args: argparse.Namespace) -> Pipeline:
    on_error = "skip" if args.skip_bad else "raise"
    diarizer = ClusteringDiarizer(num_speakers=args.speakers, model_dir=args.model_dir)
    scorer = DiarizationScorer(args.output / "scores", collar_s=args.collar, skip_overlap=args.skip_overlap)
    return Pipeline(
        "diarization",
        stages=[
            AudioReader(args.input, references=args.references).with_(
                {"AudioReader": {"on_error": on_error}}
            ),
            # Each worker holds the models and a whole recording, so the limit that matters is a node's.
            diarizer.with_(num_workers_per_node=args.workers_per_node, on_error=on_error),
            scorer.with_(on_error=on_error),
            RttmWriter(args.output / "rttm"),
        ],
    )


def print_scores(summary: dict) -> None:
    rows = [("recording", "speakers", "DER", "one speaker", "one speaker on detected speech")]
    for record in [*summary["recordings"], {"name": "all", **summary["total"]}]:
        speakers = f"{record['speakers']} of {record['reference_speakers']}" if "speakers" in record else ""
        rates = [record[system]["der"] for system in ("diarizer", "one_speaker", "one_speaker_on_speech")]
        rows.append((record["name"], speakers, *("-" if rate is None else f"{rate:.1%}" for rate in rates)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if summary["recordings"] else ():
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if summary["no_reference"]:
        print("No reference, so not scored:", ", ".join(summary["no_reference"]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", help="a folder of recordings, with any .cha, .rttm and .uem files")
    parser.add_argument("output", type=Path, help="the folder that gets rttm/ and scores/")
    parser.add_argument("--backend", help="by default auto; `curator-exec backends` lists the others")
    parser.add_argument("--references", help="where the references are, if not among the recordings")
    parser.add_argument("--speakers", type=int, help="how many people speak in each recording, if known")
    parser.add_argument("--workers-per-node", type=int, default=1, help="diarizers on each node (default 1)")
    parser.add_argument("--checkpoint-dir", help="run again with the same folder to skip finished recordings")
    parser.add_argument("--model-dir", help="a folder with the two model files, for nodes with no network")
    parser.add_argument(
        "--collar", type=float, default=0.25, help="unscored seconds on each side of a boundary"
    )
    parser.add_argument("--skip-overlap", action="store_true", help="do not score overlapping speech")
    parser.add_argument("--skip-bad", action="store_true", help="report a bad recording and go on")
    args = parser.parse_args(argv)
    try:
        result = build_pipeline(args).run(backend=args.backend, checkpoint_dir=args.checkpoint_dir)
    except CuratorError as error:
        sys.exit(getattr(error, "summary", str(error)))
    written = result.stages["RttmWriter"].tasks_out
    print(f"RTTM files written by this run: {written}, in {args.output / 'rttm'}")
    for failure in result.failures:
        print("Failed:", failure.error)
    print_scores(json.loads((args.output / "scores" / "summary.json").read_bytes()))


if __name__ == "__main__":
    main()
