# Raw text to a filtered, deduplicated Parquet dataset, after the FineWeb recipe.
name: text-curation
stages:
  - type: JsonlReader
    path: tutorials/text_curation/sample

  # Repair first, so that the filters judge, and dedup compares, what the author wrote.
  - type: UnicodeRepair
  - type: LanguageFilter
    languages: [en]
    min_score: 0.65

  - type: GopherRepetitionFilter
  - type: GopherQualityFilter
  - type: C4Filter
    line_endings: null  # FineWeb keeps lines that end without punctuation.
  - type: FineWebFilter

  # After C4 has taken out cookie notices and the like, which would make copies look different.
  - type: FuzzyDedup
    threshold: 0.8
    removed_path: curated-duplicates.jsonl

  - type: EmailRedactor
  - type: PhoneRedactor
  - type: ParquetWriter
    path: curated
