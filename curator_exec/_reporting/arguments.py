"""What a report says about each stage's arguments and code, so that two reports can be compared."""

from __future__ import annotations

import contextlib

from curator_exec._identity.stage import StageIdentity
from curator_exec._spec.spec import PipelineSpec
from curator_exec._util.secrets import is_secret_name

# So few digits of a digest show that a value has changed, and do not let anybody confirm a guess at it.
_DIGITS = 4

Described = dict[str, dict[str, dict[str, str]]]


def described(spec: PipelineSpec) -> Described:
    """The "arguments" and the "code" of each stage that the user wrote. Only harmless values are shown."""
    stages, found = {each.name: each.stage for each in spec.stages}, Described()
    for group in spec.groups:
        arguments, code = dict[str, str](), dict[str, str]()
        with contextlib.suppress(Exception):  # A stage's `params` may raise, which must not cost the report.
            for name in group.stages:
                record = StageIdentity(stages[name], reads_files=False).record
                for key, digest in record.arguments.items():
                    arguments[key] = record.shown.get(key) or "***" + digest[:_DIGITS] * (
                        not is_secret_name(key)
                    )
                code |= {key: digest[:_DIGITS] for key, digest in record.code.items()}
            found[group.name] = {"arguments": arguments, "code": code}
    return found
