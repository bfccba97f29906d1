"""One commit of a hub repository: from the hub when it answers, and otherwise from the cache."""

import errno
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download
from tqdm import tqdm

from oarlock.config.errors import StartError

logger = logging.getLogger(__name__)

SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt")
LISTING_TIMEOUT_S = 10
NUM_DOWNLOADS = 8


class Repository:
    def __init__(self, name: str, revision: str | None, cache_dir: str | None) -> None:
        self.name = name
        self.revision = revision or constants.DEFAULT_REVISION
        self.cache_dir = cache_dir
        with self._explained():
            try:
                info = HfApi().model_info(name, revision=self.revision, timeout=LISTING_TIMEOUT_S)
            except errors.HFValidationError:
                raise
            except Exception as error:  # whatever keeps the hub from answering, a cached copy still serves
                self.online, self.folder = False, self._cached(error)
                self.files = os.listdir(self.folder)
                if not any(".safetensors" in file for file in self.files):  # not yet fetched, most likely
                    self.files.append(constants.SAFETENSORS_SINGLE_FILE)
                logger.info("Using the cached copy of %s: %s", name, _first_line(error))
            else:
                self.online, self.files = True, [file.rfilename for file in info.siblings or []]
                small = [file for file in self.files if _is_small(file)]
                if not small:
                    raise StartError(f"The hub repository {name} has no config.json and no tokenizer.")
                # Asking by revision, not commit, records what the revision meant for a start with no network.
                first = "config.json" if "config.json" in small else min(small, key=len)
                self.folder = self._download(first, self.revision).parent
        self.commit = self.folder.name

    def download_small_files(self) -> Path:
        self.download([name for name in self.files if _is_small(name)])
        return self.folder

    def download(self, names: list[str]) -> None:
        missing = [name for name in names if not (self.folder / name).is_file()]
        if not missing:
            return
        if not self.online:
            raise ConnectionError(
                f"The hub cannot be reached, and the cache lacks {missing[0]} of {self.name}."
            )
        logger.info("Downloading %d files of %s", len(missing), self.name)
        with self._explained(), ThreadPoolExecutor(NUM_DOWNLOADS) as pool:
            list(pool.map(lambda name: self._download(name, self.commit), missing))

    def _download(self, name: str, revision: str) -> Path:
        path = hf_hub_download(
            self.name, name, revision=revision, cache_dir=self.cache_dir, tqdm_class=_Progress
        )
        return Path(path)

    def _cached(self, cause: Exception) -> Path:
        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.cache_dir,
                local_files_only=True,
                allow_patterns=[],
            )
        except errors.LocalEntryNotFoundError:
            raise cause from None
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns a failure into one sentence: a StartError if it is permanent, and otherwise an OSError."""
        name = self.name
        try:
            yield
        except StartError:
            raise
        except errors.HFValidationError as error:
            raise StartError(f"{name!r} is neither a folder nor a hub id.") from error
        except errors.GatedRepoError as error:
            raise StartError(f"{name} is gated: accept its terms on the hub, and set HF_TOKEN.") from error
        except errors.RepositoryNotFoundError as error:
            message = f"{name} is neither a folder nor on the hub; if it is private, set HF_TOKEN."
            raise StartError(message) from error
        except errors.RevisionNotFoundError as error:
            raise StartError(f"{name} has no revision {self.revision!r}.") from error
        except errors.OfflineModeIsEnabled as error:
            raise StartError(f"{name} is not in the cache, and HF_HUB_OFFLINE is set.") from error
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
                status = cause.response.status_code
                raise StartError(f"The hub answers {status} for {name}; check it and HF_TOKEN.") from error
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EROFS, errno.EACCES):
                cache = self.cache_dir or constants.HF_HUB_CACHE
                raise StartError(f"Cannot download {name} to {cache}: {error.strerror}.") from error
            raise ConnectionError(f"Cannot download {name}: {_first_line(error)}") from error


class _Progress(tqdm):  # type: ignore[type-arg]
    """A log line every few seconds, since a pod has no terminal to draw a bar on."""

    def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
        options.update(disable=False, delay=2, mininterval=5, leave=False)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            logger.info("Downloading %s: %.0f of %.0f MB", self.desc, self.n / 1e6, (self.total or 0) / 1e6)


def _is_small(name: str) -> bool:
    return name.endswith(SMALL_FILES) and os.path.dirname(name) in ("", "additional_chat_templates")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
