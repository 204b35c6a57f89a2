"""Chooses the writer for an export."""

from pathlib import Path
from typing import Literal

from loopdt.files import StrPath, check_contained, require_vacant
from loopdt.policy.exchange import hugging_face
from loopdt.policy.policy import Policy
from loopdt.specs.errors import InputError, unknown


def export(
    policy: Policy | StrPath,
    out: StrPath,
    format: Literal["onnx", "huggingface"] = "onnx",
    *,
    loops: int | None = None,
    target_return: Literal["auto"] | None = None,
) -> None:
    """Write a policy, or a run's, as a new ONNX file or a new folder in Hugging Face's layout.

    Args:
        loops: Times that the ONNX file applies the blocks, if not as many as in training.
        target_return: "auto" for an ONNX file that chooses its own target at each step.
    """
    if format not in ("onnx", "huggingface"):
        raise unknown("format", format, ("onnx", "huggingface"))
    if isinstance(loops, str):
        raise InputError("An exported model has a fixed depth. Give a number of loops.")
    if target_return is not None and (target_return, format) != ("auto", "onnx"):
        raise InputError("A target is an input of the exported model. Only ONNX can hold auto.")
    require_vacant(Path(out))
    if not isinstance(policy, Policy):
        check_contained(Path(policy), Path(out))
        policy = Policy.load(policy)
    policy.warn_if_unfinished()
    if format == "huggingface":
        if loops is not None:
            raise InputError("Only an ONNX file can have another number of loops.")
        hugging_face.write_hugging_face(policy, Path(out))
    else:
        from loopdt.policy.exchange.onnx_file import write_onnx  # slow to import

        if Path(out).is_dir():
            raise InputError(f"{out} is a folder. Name a file, such as {Path(out, 'policy.onnx')}.")
        write_onnx(policy, Path(out), loops, automatic=target_return == "auto")
