# One month of web pages and press releases to packed token shards. The variable MONTH says which.
name: pretraining
write_dropped: dropped/${MONTH}
stages:
  - type: Branch
    branches:
      web:
        - {type: WarcReader, path: "data/${MONTH}/web"}
        - {type: MapRows, fn: "pretraining_steps:from_web"}
      press:
        - {type: JsonlReader, path: "data/${MONTH}/press", batch_bytes: 1000000}
        - {type: MapRows, fn: "pretraining_steps:from_press"}

  # The cheap filters come first.
  - {type: UrlFilter, domains: tutorials/pretraining/blocked-domains.txt}
  - {type: UnicodeRepair}
  - {type: LanguageFilter, languages: [en]}
  - {type: GopherRepetitionFilter}
  - {type: GopherQualityFilter}
  - {type: C4Filter, line_endings: null}

  # The indexes remember earlier months. The other three dedup stages look within this month.
  - {type: ExactDedup, id_field: url, index: index/exact}
  - {type: FuzzyDedup, id_field: url, index: index/fuzzy}
  - {type: TextEmbeddingStage, max_tokens: 128}
  - {type: SemanticDedup, id_field: url, threshold: 0.97}
  - {type: "pretraining_steps:drop_embedding"}

  # These two shorten texts, so they follow the stages that compare whole ones.
  - {type: LineDedup}
  - {type: SubstringDedup}
  - {type: WordCountFilter, min_words: 50}

  - {type: Decontaminate, reference: tutorials/pretraining/benchmark.jsonl, reference_fields: question}
  - {type: EmailRedactor}
  - {type: Split, fractions: {train: 0.95, val: 0.05}}

  - {type: Tokenize, tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct}
  - type: Mix
    shares: {web: 0.2, press: 0.8}
    by: source
    size_field: tokens
    total: ${TOKENS:-200000}
    max_epochs: 2
  - {type: Shuffle}

  # Each split is packed on its own, so that no row holds text of both.
  - type: Branch
    branches:
      train:
        - {type: FunctionFilter, function: "pretraining_steps:is_train", text_field: split, reason: other_split}
        - {type: Pack, length: 2048}
        - {type: TokenWriter, path: "shards/${MONTH}/train"}
      val:
        - {type: FunctionFilter, function: "pretraining_steps:is_val", text_field: split, reason: other_split}
        - {type: Pack, length: 2048}
        - {type: TokenWriter, path: "shards/${MONTH}/val"}
