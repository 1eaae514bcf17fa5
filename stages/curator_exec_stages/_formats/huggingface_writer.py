"""Writing a dataset that Hugging Face's `datasets` opens: Parquet files, and a card that names the splits."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from curator_exec import RunInfo, SpecError
from curator_exec.storage import Location
from curator_exec.toolkit import checks
from curator_exec_stages._base.fields import FIELD
from curator_exec_stages._base.messages import some
from curator_exec_stages._base.options import refuse
from curator_exec_stages._base.output_folder import Mode
from curator_exec_stages._base.storage import Options, PathLike
from curator_exec_stages._documents import DocumentBatch
from curator_exec_stages._formats.parquet_writer import ParquetWriter

_CARD = "README.md"
_CARD_PARTS = re.compile(r"\s*---\r?\n(.*?)^---[ \t]*\r?$\n?(.*)", re.DOTALL | re.MULTILINE)
_NEW_TEXT = "\nThis dataset was written by curator-exec. Describe it here: a later run keeps your text.\n"
_USUAL_FIELD = "split"
_USUAL_SPLITS = ("train", "validation", "test")
_SPLIT_NAME = re.compile(r"(?!all\Z)\w+(\.\w+)*")  # The rule of `datasets`.


class HuggingFaceWriter(ParquetWriter):
    """Writes a folder that `datasets.load_dataset(path)` opens with its splits, and returns each file's path.

    Each split's rows go into Parquet files in a subfolder such as `split=train/`, and all files get one schema.
    Features that the input came with, such as the names of a label's classes, are kept. The dataset card,
    `README.md`, lists the splits. You may edit it: a run replaces only its default configuration, and removes
    `dataset_info`, which would describe the earlier rows. Nothing is uploaded to the Hub.

    Args:
        path: The folder, or a URL.
        split_field: The field that names each row's split, as `Split` sets it. A name consists of letters, digits
            and underscores, and is not "all". The field is not among the features. With None, or if no row has
            the default field, all rows are in "train". It is an error if only some rows have a split.
        mode: For output that is already there: "update" (replace only the pipeline's own), "overwrite", "append"
            or "error".
        compression: A Parquet codec, or None.
        types: Casts by field or field path, as for `ParquetWriter`.
        storage_options: Passed to fsspec for a URL.
    """

    def __init__(
        self,
        path: PathLike,
        split_field: str | None = _USUAL_FIELD,
        *,
        mode: Mode = "update",
        compression: str | None = "zstd",
        types: Mapping[str, str] | None = None,
        storage_options: Options = None,
    ) -> None:
        refuse(type(self).__name__, {"split_field": split_field}, split_field=checks.optional(FIELD))
        super().__init__(
            path,
            mode=mode,
            compression=compression,
            types=types,
            partition_by=split_field,
            storage_options=storage_options,
        )
        self.split_field = split_field
        self._folder.keeps_checksums = True

    def inputs(self) -> Sequence[str]:
        return () if self.split_field == _USUAL_FIELD else self.partition_by

    def preflight(self) -> None:
        super().preflight()
        _read_card(self._folder.location / _CARD)

    def process(self, task: DocumentBatch) -> str | Iterator[str] | None:
        if isinstance(task, DocumentBatch) and task.num_rows and self.split_field:
            splits = task.column(self.split_field)
            if self.split_field == _USUAL_FIELD and all(split is None for split in splits):
                return self._write(task, "")
            for row, split in enumerate(splits):
                if not (isinstance(split, str) and _SPLIT_NAME.fullmatch(split)):
                    fault = "is null or absent" if split is None else "cannot name a split"
                    raise ValueError(
                        f"{task.locate(row)}: the field {self.split_field!r} {fault}. Use a text of letters, "
                        "digits and underscores other than 'all', or pass split_field=None to write one split"
                    )
        return super().process(task)

    def _finish(self, run: RunInfo, files: Mapping[str, Location]) -> Mapping[str, str]:
        import yaml

        partition_types = super()._finish(run, files)
        data_files = _data_files([name for name in files if name.endswith(self.extension)])
        if data_files and self._folder.is_complete:
            fields, text = _read_card(self._folder.location / _CARD)
            others = [config for config in fields.get("configs", []) if config["config_name"] != "default"]
            # `datasets` goes on giving the rows in its cache for as long as the card's fields stay the same.
            description = f"The checksum of the files is {self._folder.checksum()}."
            default = {"config_name": "default", "description": description, "data_files": data_files}
            fields["configs"] = [default, *others]
            fields.pop("dataset_info", None)
            header = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
            self._folder.put_unlisted(_CARD, f"---\n{header}---\n{text}".encode())
        return partition_types


def _data_files(names: Collection[str]) -> list[dict[str, str]]:
    """The card's entry for each split that these files hold."""
    folders = {name.rpartition("/")[0] for name in names}
    if "" in folders and len(folders) > 1:
        raise ValueError(
            f"the rows in {some([name for name in names if '/' not in name], 3)} have no split, but other rows "
            "have one. Give every row a split, or pass split_field=None to write one split"
        )
    patterns = {
        folder.partition("=")[2] or "train": f"{folder}/*.parquet".lstrip("/") for folder in sorted(folders)
    }
    order = dict.fromkeys(split for split in (*_USUAL_SPLITS, *patterns) if split in patterns)
    return [{"split": split, "path": patterns[split]} for split in order]


def _read_card(file: Location) -> tuple[dict[str, Any], str]:
    """The fields at the top of the card, and the text below them."""
    import yaml

    with contextlib.suppress(FileNotFoundError):
        try:
            text = file.read().decode("utf-8-sig")
            parts = _CARD_PARTS.fullmatch(text)
            fields = {**(yaml.safe_load(parts[1]) or {})} if parts else {}
            if not all(config.get("config_name") for config in fields.get("configs", [])):
                raise ValueError("one of its configs has no config_name")
        except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
            raise SpecError(f"{file} is not a dataset card ({error}): correct it or move it") from None
        return fields, parts[2] if parts else text
    return {}, _NEW_TEXT
