"""Download the models that the tests use, so that the tests themselves need no network.

A model that cannot be fetched is reported; the tests that need it then skip, and say so.
"""

import sys

from curator_exec import NodeInfo
from curator_exec_stages import ClusteringDiarizer, TextEmbeddingStage, Tokenize

for stage in (TextEmbeddingStage(), ClusteringDiarizer()):
    try:
        stage.setup_on_node(NodeInfo(node_id="tests"))
    except OSError as error:
        print(f"{type(stage).__name__}: NOT FETCHED: {error}", file=sys.stderr)
    else:
        print(f"{type(stage).__name__}: ready")

try:
    Tokenize("HuggingFaceTB/SmolLM2-135M-Instruct", messages_field="messages").preflight()
except OSError as error:
    print(f"Tokenize: NOT FETCHED: {error}", file=sys.stderr)
else:
    print("Tokenize: ready")
