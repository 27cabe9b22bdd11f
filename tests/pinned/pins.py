"""What is pinned of a build: the keys of its tasks, and hashes of its code."""

import hashlib
import json
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import mlfc
from mlfc.target import host, parse_target
from mlfc.tune import extract_tasks
from mlfc.tuning import ReplayTrace, TuneContext
from tests.pinned.models import BUILDS

HERE = Path(__file__).parent
_SOURCES = (".c", ".h", ".cu", ".cl", ".graph", ".relay")


def _hash(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _nominal_caches():
    """A target that happens to be this machine's CPU would take its caches."""
    return mock.patch.object(host, "cache_sizes", dict)


def contexts(name):
    make, options = BUILDS[name]
    names = "target", "dims", "max_ram", "rounding", "precision"
    given = {k: v for k, v in options.items() if k in names}
    with _nominal_caches():
        tasks, target = extract_tasks(make()[0], **given), parse_target(options["target"])
    return [TuneContext(x, target, ReplayTrace(), threads=options.get("threads", 1)) for x in tasks]


def keys(name):
    """For each task: its record's key, family, sizes and sketch, and its default schedule."""
    records = (x.record({}, x.default) for x in contexts(name))
    fields = (
        (*x.key, x.family, list(x.sizes), x.sketch, _hash(json.dumps(x.trace))) for x in records
    )
    return [" ".join(map(str, x)) for x in fields]


def code(name):
    """Objects depend on LLVM's version, so their text stands for them."""
    make, options = BUILDS[name]
    texts = {}

    def dump(kind, title, text):
        if kind == "ll":
            texts[title] = texts.get(title, "") + text()

    with _nominal_caches(), tempfile.TemporaryDirectory() as folder:
        library = mlfc.build(make()[0], dump=dump, **options)
        library.export(path := Path(folder, "model.tar"))
        with tarfile.open(path) as archive:
            metadata = json.load(archive.extractfile("./metadata.json"))
    for module in metadata.get("modules", {"": metadata}).values():
        del module["export_datetime"], module["mlfc"]["members"], module["mlfc"]["provenance"]
    texts["metadata.json"] = json.dumps(metadata)
    for member, data in library.module.files.items():
        if member.endswith(_SOURCES) and not member.startswith("runtime/"):
            texts[member] = bytes(data).decode()
    return {member: _hash(text) for member, text in sorted(texts.items())}


def pinned(kind):
    return json.loads((HERE / f"{kind.__name__}.json").read_text())


def update(kind):
    values = {name: kind(name) for name in BUILDS}
    (HERE / f"{kind.__name__}.json").write_text(json.dumps(values, indent=1) + "\n")
