# Press releases to a dataset of conversations: an LLM writes four summaries of each, and a judge picks the best.
name: posttraining
x-server: &server
  model: ${MODEL:-SmolLM2-135M-Instruct}
  base_url: ${OPENAI_BASE_URL:-http://127.0.0.1:8080/v1}
  cache_dir: answers
  with: {num_workers: 1, concurrency: 4, on_error: skip, resources: {cpus: 0.25}}  # They mostly wait.
stages:
  - {type: JsonlReader, path: data/press}
  - {type: WordCountFilter, min_words: 100, max_words: 300}
  - {type: MapRows, fn: "posttraining_steps:as_task"}
  - {type: LimitPerKey, name: sample, field: party, n: "${PER_PARTY:-5}"}

  - type: ChatStage
    <<: *server
    name: write
    prompt: "{prompt}"
    n: 4
    temperature: 0.7
    max_tokens: 200
    output_field: answers
  - {type: MapRows, fn: "posttraining_steps:each_answer"}
  - type: ChatStage
    <<: *server
    name: judge
    prompt: "{prompt}\n\nSomeone answered:\n{answer}\n\nScore that answer from 1 (wrong) to 5 (true and brief)."
    schema:
      type: object
      properties: {score: {enum: [1, 2, 3, 4, 5]}}
      required: [score]
      additionalProperties: false
    temperature: 0
    output_field: verdict

  - {type: LimitPerKey, name: best, field: url, n: 1, best: verdict.score}
  - {type: ScoreFilter, field: verdict.score, top: 0.9}
  - {type: Join, other: tutorials/posttraining/regions.csv, "on": state}
  - {type: MapRows, fn: "posttraining_steps:as_conversation"}
  - {type: Split, fractions: {train: 0.8, test: 0.2}, by: url}
  - {type: HuggingFaceWriter, path: summaries}
