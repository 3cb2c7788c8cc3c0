"""The settings that suit a machine without a GPU. `slipway try` uses them too."""

import os

# One is left to Airflow: threads that wait for each other slow to a crawl when they must share a core.
_CORES = max(1, min((os.cpu_count() or 1) - 1, 8))
_MEMORY_GIB = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30

# Each is a default, which the user's own variable overrides.
CPU_SETTINGS = {
    "SLIPWAY_QUANTIZER_GPUS": "0",
    "SLIPWAY_QUANTIZER_CPUS": str(_CORES),
    "SLIPWAY_PREDICTOR_ENGINE": "torch",
    "SLIPWAY_PREDICTOR_DEVICE": "cpu",
    "SLIPWAY_PREDICTOR_CPUS": str(_CORES),
    # Weights take several times their stored size once they are 32-bit floats.
    "SLIPWAY_GPU_MEMORY_GIB": f"{_MEMORY_GIB / 6:.1f}",
    "SLIPWAY_GPUS_PER_POD": "1",
    "SLIPWAY_MAX_LATENCY_S": "60",
    "SLIPWAY_PREDICTOR_MAX_WAIT_S": "120",
    "SLIPWAY_SIZED_REQUESTS": "1",
    "SLIPWAY_CONCURRENCY": "1",
    "SLIPWAY_STRESS_MIN_REQUESTS": "5",
    "SLIPWAY_STRESS_MAX_REQUESTS": "5",
    "SLIPWAY_CAPACITY_BUDGET_S": "2",
}
