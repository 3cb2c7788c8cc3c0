"""What the exit of a pod's program means, and whose fault it is. Pods and `slipway try` share this."""

import re

from slipway.core.errors import REPRODUCE_REMEDY, Code, Failure, SlipwayError
from slipway.pod_main import DOWNLOADED

_STOPPED_FROM_OUTSIDE = (0, 137, 143)
# The program never ran, or was lost. Kubernetes gives 128 for a StartError, and 255 after a node's restart.
_NODE_FAULTS = (128, 255)
_IMAGE_FAULTS = (2, 126, 127)  # Wrong arguments, and an entry point that cannot be run or is missing.


def explain_quantizer_exit(log: str, how: str) -> SlipwayError:
    """`log` is the end of its output. `how` describes the exit, for a quantizer that named no cause itself."""
    if failure := Failure.from_log(log):
        return SlipwayError.of(failure)
    message = f"The quantizer stopped ({how})."
    return SlipwayError(Code.INTERNAL_ERROR, message, "Retry. In a run, the shards that it finished are kept.")


def explain_inspector_exit(log: str, how: str) -> SlipwayError:
    if failure := Failure.from_log(log):
        return SlipwayError.of(failure)
    remedy = "Retry. Check that the predictor's image has the same version of Slipway as Airflow."
    return SlipwayError(Code.INTERNAL_ERROR, f"The inspector stopped ({how}).", remedy)


def explain_predictor_exit(log: str, exit_code: int, *, out_of_memory: bool = False) -> SlipwayError:
    if failure := Failure.from_log(log):
        return SlipwayError.of(failure)
    if out_of_memory:
        remedy = "Lower best_of or max_input_tokens."
        return SlipwayError(Code.MODEL_CRASHED, "The predictor ran out of memory.", remedy)
    if exit_code in _STOPPED_FROM_OUTSIDE:
        return SlipwayError(Code.INTERNAL_ERROR, "The predictor was stopped from outside.", "Retry.")
    if exit_code in _NODE_FAULTS:
        message = f"The node could not start the predictor, or was restarted (exit code {exit_code}). {log[-300:]}"
        return SlipwayError(Code.INTERNAL_ERROR, message.strip(), "Check the node, then retry.")
    if exit_code in _IMAGE_FAULTS:
        message = f"The predictor's image did not accept its command (exit code {exit_code}). {log[-300:]}"
        remedy = "Give the images and Airflow the same version of Slipway, then retry."
        return SlipwayError(Code.INTERNAL_ERROR, message.strip(), remedy, permanent=True)
    return SlipwayError(Code.MODEL_CRASHED, f"The predictor exited with code {exit_code}.", REPRODUCE_REMEDY)


class NotReadyError(SlipwayError):
    """The predictor runs, and its deadline has passed. Nothing crashed, so nothing points at the model."""

    def __init__(self, running_s: int) -> None:
        message = f"The predictor was not ready {running_s} s after it started."
        super().__init__(Code.CLUSTER_NOT_READY, message, "Check the node's load and the pod's log, then retry.")


def explain_late_start(log: str, running_s: int) -> SlipwayError:
    """It is S3's fault if the download took more than half of the time."""
    downloaded = re.search(DOWNLOADED.replace("%.0f", r"(\d+)"), log)
    if downloaded and 2 * int(downloaded[1]) <= running_s:
        return NotReadyError(running_s)
    spent = f"took {downloaded[1]} s of that" if downloaded else "had not finished"
    message = f"The predictor was not ready {running_s} s after it started. Its download from S3 {spent}."
    return SlipwayError(Code.STORAGE_UNAVAILABLE, message, "Check S3's speed, or lower SLIPWAY_MIN_TRANSFER_MB_S.")
