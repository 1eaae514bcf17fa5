"""Writes tiny_embedder/: the network of tiny_classifier/ without its head, and what sentence-transformers makes of it.

Each folder in it holds the files of one way to finish that network. It needs sentence-transformers and onnx.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

BASE, FOLDER = Path(__file__).with_name("tiny_classifier"), Path(__file__).with_name("tiny_embedder")
TEXTS = ["a good one", "bad", "long " * 20]
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

torch.manual_seed(0)
network, norm = modules.Transformer(str(BASE)), modules.LayerNorm(6)
torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
layers = [
    modules.Dense(8, 6),
    norm,
    modules.Normalize(),
    modules.Dense(6, 3, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
]
models = {
    "poolings": SentenceTransformer(
        modules=[network, modules.Pooling(8, POOLINGS, include_prompt=False)],
        prompts={"passage": "go on: "},
        default_prompt_name="passage",
    ),
    "layers": SentenceTransformer(modules=[network, modules.Pooling(8, "cls"), *layers]),
}
shutil.rmtree(FOLDER, ignore_errors=True)
for name, model in models.items():
    with tempfile.TemporaryDirectory() as saved:
        model.save(saved)
        shutil.copytree(saved, FOLDER / name)
    for path in (FOLDER / name).glob("*.*"):
        if path.name not in ("modules.json", "config_sentence_transformers.json"):
            path.unlink()
    expected = dict(zip(TEXTS, model.encode(TEXTS).astype(float).round(6).tolist(), strict=True))
    (FOLDER / name / "expected.json").write_text(json.dumps(expected) + "\n")


class States(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = network.auto_model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


names = ["input_ids", "attention_mask"]
example = network.tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
torch.onnx.export(
    States().eval(),
    tuple(example[name] for name in names),
    FOLDER / "model.onnx",
    input_names=names,
    output_names=["states"],
    dynamic_axes={name: {0: "texts", 1: "tokens"} for name in [*names, "states"]},
    dynamo=False,
)
