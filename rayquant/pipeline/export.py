"""One run of `export`: the same codes in another format, or decoded. It needs no Ray, and reads a linear at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rayquant.errors import RayquantError
from rayquant.events import Exported
from rayquant.formats.adapter import is_adapters
from rayquant.formats.tensor_files import INDEX_FILE
from rayquant.pipeline import shards
from rayquant.pipeline.assembly import write_config
from rayquant.pipeline.documents import DOCUMENT_FILES, weight_bytes, write_documents
from rayquant.pipeline.export_dense import dense_tensors
from rayquant.pipeline.export_packed import Repacking
from rayquant.pipeline.model_facts import module_of, named_for
from rayquant.pipeline.report import read_origin, read_report
from rayquant.pipeline.source import Source
from rayquant.settings import ExportSettings
from rayquant.storage import Folder

# Tells an export that was killed from somebody else's files.
_MARK = "rayquant-export.unfinished"


def export(source: Source, out: Folder, settings: ExportSettings, hub_id: str | None = None) -> Exported:
    _check_folder(out)
    if not source.quantization:
        raise RayquantError(f"{source.folder} is not quantized, so there is nothing to convert.")
    source, facts = named_for(settings.format, source)
    if settings.format == "dense":
        tensors, config, cautions, output = dense_tensors(facts), None, [], None
    else:
        repacking = Repacking(facts, settings.format)
        tensors, config, cautions = repacking.tensors(), repacking.config, repacking.layout.engine_cautions()
        output = repacking.layout.for_engines
    # No weight changes, so the figures of the job that made the codes still hold.
    job = (read_report(source.folder), origin) if (origin := read_origin(source.folder)) else None
    with _unfinished(out, source):
        with shards.ShardWriter(out) as writer:
            for name, own in _by_shard(tensors, settings.shard_size * 10**6).items():
                writer.start(name, own)
            kept = () if settings.format == "dense" else filter(is_adapters, source.entries)
            writer.finish(source, {key: source.entries[key] for key in kept})
        write_documents(out, source, origin.base_model if origin else hub_id, output, job)
        write_config(out, source, config)
    return Exported(str(out), settings.format, weight_bytes(out), tuple(cautions))


def _check_folder(out: Folder) -> None:
    if out.is_file():
        raise RayquantError(f"{out} is a file, not a folder.")
    if (names := out.names()) and (_MARK not in names or "config.json" in names):
        raise RayquantError(f"{out} holds other files, such as {names[0]}; give a new or empty folder.")


@contextmanager
def _unfinished(out: Folder, source: Source) -> Iterator[None]:
    out.write(_MARK, b"")
    try:
        yield
    except BaseException:
        with suppress(OSError, RayquantError):  # the failure may well be the storage's own
            shards.remove_shards(out)
            for name in (INDEX_FILE, *DOCUMENT_FILES, *(file.partition("/")[0] for file in source.side_files()), _MARK):
                out.remove(name)
        raise
    out.remove(_MARK)


def _by_shard(tensors: dict[str, shards.Pending], shard_bytes: int) -> dict[str, dict[str, shards.Pending]]:
    keys: dict[str, list[str]] = {}
    for key in sorted(tensors):
        keys.setdefault(module_of(key), []).append(key)
    sizes = {module: sum(tensors[key].spec.nbytes for key in own) for module, own in keys.items()}
    files = shards.cut_shards(sizes, shard_bytes)
    return {name: {key: tensors[key] for module in modules for key in keys[module]} for name, modules in files.items()}
