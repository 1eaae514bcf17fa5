"""The names by which checkpoints and work files know this library's classes and functions.

To move one, change its place here, and never its name. Releases 0.1.0 and 0.2.0 stored places instead of names,
so if they had it, also add the old place to `_MOVED`.
"""

from curator_exec import persistence

_PACKAGE = "curator_exec_stages"

_PLACES = {
    "audio.Recording": "_audio.recording:Recording",
    "audio.SpeakerTurn": "_audio.recording:SpeakerTurn",
    "batch.ArrowRows": "_documents.stores:ArrowRows",
    "batch.ChangedRows": "_documents.changed:ChangedRows",
    "batch.DictRows": "_documents.stores:DictRows",
    "batch.ExactFloat": "_documents.jsontext:ExactFloat",
    "batch.InMemory": "_documents.origin:InMemory",
    "batch.JsonRows": "_documents.stores:JsonRows",
    "batch.LooseJsonRows": "_documents.stores:LooseJsonRows",
    "batch.MixedRows": "_documents.mixed:MixedRows",
    "batch.Origin": "_documents.origin:Origin",
    "batch.WholeFile": "_documents.origin:WholeFile",
    "batch.assemble": "_documents.batch:_assemble",
    "dedup.Chains": "_dedup.chains:_Chains",
    "dedup.Explanation": "_dedup.record:Explanation",
    "dedup.Indexed": "_dedup.index:Indexed",
    "dedup.Matching": "_dedup.index:Matching",
    "dedup.Progress": "_dedup.chains:_Progress",
    "dedup.add_shingles": "_dedup.matching:_add_shingles",
    "dedup.advance": "_dedup.chains:_advance",
    "dedup.answer": "_dedup.chains:_answer",
    "dedup.begin": "_dedup.chains:_begin",
    "dedup.find_duplicates": "_dedup.matching:find_duplicates",
    "dedup.follow": "_dedup.chains:_follow",
    "dedup.pair": "_dedup.matching:_pair",
    "dedup.verify": "_dedup.matching:_verify",
    "download.File": "_download.request:DownloadedFile",
    "download.Request": "_download.request:DownloadRequest",
    "exchange.Done": "_base.exchange.rounds:Done",
    "exchange.Group": "_base.exchange.removal:Group",
    "exchange.Job": "_base.exchange.rounds:Job",
    "exchange.Part": "_base.exchange.parts:Part",
    "exchange.Pruning": "_base.exchange.removal:Pruning",
    "exchange.Run": "_base.exchange.runs:Run",
    "exchange.Share": "_base.exchange.runs:Share",
    "exchange.Table": "_base.exchange.runs:Table",
    "exchange.Verdicts": "_base.exchange.removal:Verdicts",
    "exchange.merge": "_base.exchange.runs:_merge",
    "exchange.run_here": "_base.exchange.rounds:run_here",
    "images.Batch": "_images.samples:ImageBatch",
    "images.Fingerprint": "_images.finding:Fingerprint",
    "images.Hashes": "_images.finding:Hashes",
    "images.Sample": "_images.samples:ImageSample",
    "limit.collect": "_sampling.counting:_collect",
    "limit.find_excess": "_sampling.counting:find_excess",
    "limit.rank": "_sampling.counting:_rank",
    "reading.InputFile": "_base.input_file:InputFile",
    "reading.Piece": "_base.pieces:Piece",
    "reading.Span": "_base.pieces:Span",
    "reshard.Shard": "_sampling.reshard:Shard",
    "shuffle.KeyRange": "_sampling.permuting:KeyRange",
    "shuffle.KeyedRows": "_sampling.keyed_rows:KeyedRows",
    "shuffle.permute": "_sampling.permuting:permute",
    "shuffle.scatter": "_sampling.permuting:_scatter",
    "writing.WrittenFile": "_base.writing:WrittenFile",
}

_MOVED = {
    "_formats.listing:InputFile": "reading.InputFile",
    "_formats.reading:Piece": "reading.Piece",
    "_formats.reading:Span": "reading.Span",
    "_formats.writing:WrittenFile": "writing.WrittenFile",
}

persistence.register(
    _PACKAGE,
    {name: f"{_PACKAGE}.{place}" for name, place in _PLACES.items()},
    {f"{_PACKAGE}.{old}": f"{_PACKAGE}.{_PLACES[name]}" for old, name in _MOVED.items()},
)
