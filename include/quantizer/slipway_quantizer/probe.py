"""`slipway-probe-quantizer`, which is `slipway-probe` with a look at the GPU."""

from slipway.installation import probe


def find_gpu() -> probe.Gpu:
    import torch

    torch.ones(1, device="cuda").sum().item()  # A driver that is too old may show only when a kernel runs.
    found = torch.cuda.get_device_properties(0)
    capability = found.major + found.minor / 10
    return probe.Gpu(name=found.name, memory_gib=found.total_memory / 2**30, compute_capability=capability)


def main() -> None:
    probe.main(find_gpu)


if __name__ == "__main__":
    main()
