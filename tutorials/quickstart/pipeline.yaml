# The same job as main.py, for the command:
#   curator-exec preview tutorials/quickstart/pipeline.yaml --set JsonlReader.path=FOLDER
#   curator-exec run tutorials/quickstart/pipeline.yaml --set JsonlReader.path=FOLDER
name: quickstart
stages:
  - type: JsonlReader
    path: tutorials/text_curation/sample
  - type: GopherQualityFilter
  - type: JsonlWriter
    path: curated
