"""Which tests share one of pytest's two workers."""


def group_of(item):
    """Those that share a sandbox or a real model's builds stay together, and so do those of any other file."""
    if item.get_closest_marker("second_sandbox"):
        return "second_sandbox"
    return next((name for name in ("stack", "real_build") if name in item.fixturenames), item.path.stem)
