"""Where the files that ship beside the code are: inside the package in a wheel, at the root in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "dags").is_dir() else _PACKAGE.parents[1]

DAGS = _ROOT / "dags"
DEPLOY = _ROOT / "deploy"
