"""Hugging Face's features, such as the names of a label's classes, which travel in an Arrow schema's metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

_KEY = b"huggingface"


def features_of(table: Any) -> dict[str, Any]:
    """The feature of each column that has one."""
    described = json.loads((table.schema.metadata or {}).get(_KEY, b"{}"))
    return dict(described.get("info", {}).get("features") or {})


def with_features(table: Any, features: Mapping[str, Any]) -> Any:
    """`table` with the features of its own columns as its only metadata.

    The rest, such as what pandas noted about its index, need not be true of a table that has been changed.
    """
    own = {name: features[name] for name in table.schema.names if name in features}
    return table.replace_schema_metadata({_KEY: json.dumps({"info": {"features": own}})} if own else None)
