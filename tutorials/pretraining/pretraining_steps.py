"""The functions that pipeline.yaml names."""

from curator_exec import stage


def from_web(row):
    return {"source": "web", "url": row["url"], "text": row["text"]}


def from_press(row):
    return {"source": "press", "url": row["url"], "text": row["text"]}


@stage
def drop_embedding(batch):
    """Spares the later stages from storing the vectors."""
    return batch.drop(["embedding"])


def is_train(split):
    return split == "train"


def is_val(split):
    return split == "val"
