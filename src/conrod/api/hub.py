"""Models on the Hugging Face Hub."""

import re
from pathlib import Path, PurePosixPath

from conrod.errors import ModelError, UnsupportedError

SCHEME = "hf://"

_ADDRESS = re.compile(rf"{SCHEME}(?P<repository>[^/@]+/[^/@]+)/(?P<file>[^@]+)(?:@(?P<revision>.+))?")


class HubModel:
    """A model's file, downloaded into the hub's own cache."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match or not _stays_inside(match["file"]):
            raise ModelError(f"{address!r} is not of the form {SCHEME}owner/repo/file[@revision]")
        self._address, self._repository, self._file = address, match["repository"], PurePosixPath(match["file"])
        self.path = self._download(self._file, match["revision"])

    def fetch_beside(self, location: str) -> None:
        """Downloads a file of weights from the same commit, whose hash names the snapshot's folder."""
        if _stays_inside(location):  # The frontend refuses the others.
            self._download(self._file.parent / location, self.path.parents[len(self._file.parts) - 1].name)

    def _download(self, file: PurePosixPath, revision: str | None) -> Path:
        try:
            import huggingface_hub
        except ImportError as error:
            raise UnsupportedError("hf:// needs the hub extra: pip install '.[hub]' in a clone") from error
        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, str(file), revision=revision))
        except Exception as error:  # Its errors, and those of its HTTP client, have no narrower base.
            reason = " ".join(str(error).split())
            raise ModelError(f"cannot download {str(file)!r} for {self._address}: {reason}") from error


def _stays_inside(location: str) -> bool:
    path = PurePosixPath(location)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
