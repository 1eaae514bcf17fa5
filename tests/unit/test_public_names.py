"""The public names. A change to one of these lists belongs in CHANGELOG.md, with its upgrade step."""

import importlib
import pkgutil

import pytest

from curator_exec._driver.options import RunKeywords, RunOptions
from curator_exec._model.rules import FIELDS

NAMES = {
    "curator_exec": """
        BackendError Barrier Bottleneck Branch CapacityError CompositeStage CuratorError Distribution Failure NodeInfo
        PathUse Pipeline Placement PreviewInfo ProcessingStage Resources RunInfo RunResult SpecError StageError StageStats
        Stream UnsupportedError WorkerInfo claim_output count count_dropped observe revoke_output stage task_ids
    """,
    "curator_exec.backend": """
        Autoscale Backend Bundle Cluster Engine Fixed Handover Lost Node Note Notice Payload PerNode PhasePlan PhaseRun
        PipelineSpec Plan PoolLayout PoolPlan Result ScheduledEngine Settings StepCoordinator StepPlan StepRunner StepSpec
        WorkerContext WorkerEvent WorkerSlot
    """,
    "curator_exec.persistence": """
        dumps find loads register
    """,
    "curator_exec.pool": """
        AsyncResult IMapIterator Pool register_joblib
    """,
    "curator_exec.storage": """
        Entry FOLDER_LEASE Lease Location REQUEST_BYTES StagedPath folder_lease held_lease lease locate shown
        temporary
    """,
    "curator_exec.testing": """
        ClusterConformance Conformance
    """,
    "curator_exec_stages": """
        ArxivSource AudioReader C4Filter ChatStage ClusteringDiarizer CommonCrawlSource CsvReader
        Decontaminate DiarizationScorer Diarizer DocumentBatch DocumentFilter DocumentReader DocumentWriter
        DownloadRequest DownloadSource DownloadStage DownloadedFile EmailRedactor ExactDedup FileReader
        FineWebFilter FunctionFilter FunctionModifier FunctionScorer FuzzyDedup GopherQualityFilter
        GopherRepetitionFilter GroupBy HuggingFaceWriter ImageBatch ImageDuplicatesFinder
        ImageDuplicatesRemovalStage ImageEmbeddingStage ImageReader ImageSample Join JsonlReader JsonlWriter
        LanguageFilter LimitPerKey LineDedup MapRows Mix Pack ParquetReader ParquetWriter PdfReader
        PhoneRedactor Recording Reshard RttmWriter ScoreFilter SemanticDedup Shuffle SpeakerTurn Split
        SubstringDedup TableReader TextClassifierStage TextEmbeddingStage TextReader TokenWriter Tokenize
        UnicodeRepair UrlFilter UrlListReader UrlListSource WarcReader WebDatasetReader WebDatasetWriter
        WikipediaSource WordCountFilter
    """,
    "curator_exec_backends.multiprocess": """
        MultiprocessBackend
    """,
    "curator_exec_backends.spark": """
        ray_on_spark
    """,
    "curator_exec_backends.testing": """
        SimulatedCluster
    """,
}


@pytest.mark.parametrize("name", NAMES)
def test_exported_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == NAMES[name].split()
    assert all(getattr(module, exported) for exported in module.__all__)


@pytest.mark.parametrize(
    ("package", "modules"),
    [
        ("curator_exec", "backend persistence pool storage testing toolkit"),
        (
            "curator_exec_backends",
            "local multiprocess nemo_curator ray_actor_pool ray_data spark testing xenna",
        ),
        ("curator_exec_stages", ""),
    ],
)
def test_public_modules(package, modules):
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    assert [module.name for module in found if not module.name.startswith("_")] == modules.split()


def test_settings_and_run_options():
    settings = """
        batch_size concurrency env fan_out initial_workers labels max_calls max_failures max_workers min_workers name
        num_workers num_workers_per_node on_error placement rate_limit resources retries retry_backoff_s timeout_s
    """
    options = """
        address backend checkpoint_dir collect fuse grace_s keep_failed key on_change progress report shard startup_timeout_s
        verbose write_dropped
    """
    assert sorted(FIELDS) == settings.split()
    assert sorted(RunKeywords.__annotations__) == sorted(RunOptions.__annotations__) == options.split()
