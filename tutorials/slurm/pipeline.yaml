# Paths are meant from the folder in which the job is submitted. Every machine must have it.
name: slurm
stages:
  - type: JsonlReader
    path: ../text_curation/sample
  - type: GopherQualityFilter
  - type: JsonlWriter
    path: curated
