"""How many more rows `Pack` needs with best fit than with concatenation. Exits with 1 if that is over 0.1%."""

import argparse
import sys
import tempfile

from curator_exec import Branch, Pipeline
from curator_exec_stages import JsonlReader, Pack, Tokenize, TokenWriter

METHODS = ("concat", "best_fit")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="JSONL files")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=2048)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ways = {way: [Pack(args.length, method=way), TokenWriter(f"{folder}/{way}")] for way in METHODS}
        result = Pipeline("packing", [JsonlReader(args.text), Tokenize(args.tokenizer), Branch(ways)]).run(
            backend="local"
        )
    concat, best_fit = (result.stages[f"{way}.Pack"].rows_out for way in METHODS)
    tokens = result.stages["concat.Pack"].metrics["tokens"]
    print(
        f"{tokens:,} tokens: {concat:,} rows by concat, {best_fit:,} by best fit, {best_fit / concat - 1:.3%} more"
    )
    sys.exit(best_fit > 1.001 * concat)


if __name__ == "__main__":
    main()
