"""The names inside a run folder, which are part of its format."""

FORMAT_VERSION = 3

RUN_FILE = "run.json"
LOCK_FILE = "run.lock"
EPISODES_FILE = "episodes.sqlite"
INBOX_FILE = "inbox.sqlite"  # only in a run of `etude serve`
IMAGES_DIR = "images"  # beside those two, which refer to its files
METRICS_FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.jsonl"
WARM_START_FILE = "warm_start.jsonl"
REWOUND_DIR = "rewound"  # records that were later than the checkpoint that a run resumed from
LOGS_DIR = "logs"
STATUS_FILE = "status.json"  # among the logs
CHECKPOINTS_DIR = "checkpoints"

WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"  # with LoRA, in place of the weights
ADAPTER_CONFIG_FILE = "adapter_config.json"
QUANTIZATION_FILE = "quantization.json"  # beside an adapter that was trained on 4-bit weights
SHARDED_WEIGHTS = "weights"  # with several ranks, these folders take the place of the two kinds of file
SHARDED_OPTIMIZER = "optimizer"
PROGRESS_FILE = "progress.json"
