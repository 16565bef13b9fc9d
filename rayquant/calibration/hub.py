"""A data set on the Hugging Face hub, as files that are fetched a block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from rayquant.calibration.data_file import BLOCK_BYTES, DataFile
from rayquant.calibration.file_kinds import check_kind
from rayquant.calibration.hub_layout import chosen_files
from rayquant.calibration.sources import HUB_PREFIX, DataSource
from rayquant.errors import RayquantError, first_line

_TIMEOUT_SECONDS = 60


def hub_files(source: DataSource) -> list[DataFile]:
    import huggingface_hub

    with _reported(str(source)):
        address = huggingface_hub.parse_hf_uri(str(source.location))
        info = huggingface_hub.HfApi().dataset_info(address.id, revision=address.revision, timeout=_TIMEOUT_SECONDS)
    names = sorted(sibling.rfilename for sibling in info.siblings or [])
    configs = info.card_data.get("configs") if info.card_data else None
    file_system = huggingface_hub.HfFileSystem(block_size=BLOCK_BYTES, skip_instance_cache=True)

    @contextmanager
    def stored_bytes(name: str, shown: str) -> Iterator[IO[bytes]]:
        # By commit, so that a push in the middle of reading cannot mix two versions.
        with _reported(shown), file_system.open(f"datasets/{info.id}@{info.sha}/{name}") as file:
            yield file

    files = []
    for name in chosen_files(source, address.path_in_repo, names, configs):
        shown = f"{HUB_PREFIX}{address.id}/{name}"
        check_kind(shown)
        files.append(DataFile(shown, partial(stored_bytes, name, shown)))
    return files


@contextmanager
def _reported(subject: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise RayquantError(f"{subject} is gated; accept its terms on the hub and run 'hf auth login'.") from None
    except errors.RepositoryNotFoundError:
        raise RayquantError(f"The hub has no data set {subject}; if it is private, run 'hf auth login'.") from None
    except errors.RevisionNotFoundError:
        raise RayquantError(f"{subject} names a revision that the hub does not have.") from None
    except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.HfUriError, errors.HFValidationError) as error:
        raise RayquantError(f"The hub did not provide {subject} ({first_line(error)}).") from None
