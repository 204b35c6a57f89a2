"""Downloads files from the Hugging Face Hub, without telemetry."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loopdt.specs.errors import InputError


def download_file(model_id: str, *file_names: str, revision: str | None = None) -> Path:
    """Returns the cached path of the first of `file_names` that the repository has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        with _disable_telemetry():
            for file_name in file_names[:-1]:
                with suppress(RemoteEntryNotFoundError):
                    return Path(hf_hub_download(model_id, file_name, revision=revision))
            return Path(hf_hub_download(model_id, file_names[-1], revision=revision))
    except Exception as error:  # huggingface_hub, its HTTP client and hf_xet share no base class
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{model_id} is not a path here, and Hugging Face did not give it ({cause}). Check the "
            "id and the connection, or download the model and pass its directory."
        ) from None


@contextmanager
def _disable_telemetry() -> Iterator[None]:
    """Turns off the user agent's details, the agent registry request and Xet's transfer reports.

    The library reads its variable once, on import, so this sets the resulting constant.
    """
    from huggingface_hub import constants

    previous = constants.HF_HUB_DISABLE_TELEMETRY
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = previous
