import importlib
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import WORK

GROUPS = (
    *("measured", "quantizer", "sources", "pushes", "calibration", "adapters", "checks", "predictor"),
    *(
        "gateway",
        "sharing",
        "arenas",
        "replies",
        "evals",
        "platform",
        "sandbox",
        "lists",
        "requests",
        "history",
        "burst",
        "bodies",
        "gpu",
    ),
)

os.environ |= {"TQDM_DELAY": "inf", "HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
if unknown := set(sys.argv[1:]) - set(GROUPS):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(GROUPS)}.")
WORK.mkdir(exist_ok=True)
for group in sys.argv[1:] or GROUPS:
    print(f"\n## {group}", flush=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        importlib.import_module(f"benchmarks.{group}").measure(Path(scratch))
