"""Files on a disk or in an object store: open, list, publish and lease them without asking which it is.

folder = storage.locate("s3://bucket/lists", {"endpoint_url": ...})
with storage.lease(folder / ".lock"):
    (folder / "words.txt").write(b"ferry")
"""

from curator_exec.storage._lease import FOLDER_LEASE, Lease, folder_lease, held_lease, lease, temporary
from curator_exec.storage._locate import locate
from curator_exec.storage._location import REQUEST_BYTES, Entry, Location, StagedPath, shown

__all__ = [
    "FOLDER_LEASE",
    "REQUEST_BYTES",
    "Entry",
    "Lease",
    "Location",
    "StagedPath",
    "folder_lease",
    "held_lease",
    "lease",
    "locate",
    "shown",
    "temporary",
]
