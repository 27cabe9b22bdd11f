"""Records survive their files, and reach the kernels that they suit."""

import json
import logging
import subprocess
import sys
from dataclasses import replace

import pytest

import mlfc
from mlfc.tuning import Database, JSONDatabase, Record
from mlfc.tuning.sketches.default import SKETCH_NAMES
from mlfc.tuning.tasks.database import as_database
from mlfc.tuning.tasks.records import RecordScheduler
from mlfc.tuning.tasks.workload import distance
from tests.tuning.support import contexts_of, matmuls

VERSION_1 = (
    '{"version":1,"kernel":"k","target":"c -keys=cpu","threads":1,"family":"f","sizes":[2,3],'
    '"sketch":"tiled","choices":{"rows":2},"trace":[["unroll",["out","i0"]]],'
    '"default":false,"cost":1.0,"default_cost":2.0,"error":null,"verdict":true,"time":5.0}'
)
PLAIN = Record("k", "t", 1, "f", [2], None, {}, [], cost=1.0, default_cost=1.0)


def record_scheduler(records, target, threads):
    return RecordScheduler(as_database(records, create=False), target, threads)


def verdict(context, rank=1):
    choices = context.candidates[rank].choices
    record = context.record(choices, context.sketch.schedule(choices))
    assert not record.default
    return replace(record, cost=1.0, default_cost=2.0, verdict=True)


def write(path, *records):
    database = JSONDatabase(path)
    for record in records:
        database.commit(record)
    return path


def test_an_untidy_file_of_version_1_loads_and_is_only_appended_to(tmp_path):
    path = tmp_path / "r.jsonl"
    later = VERSION_1.replace('"version":1', '"version":99')
    mistyped = VERSION_1.replace("[2,3]", '"23"')
    text = f"\ufeff{VERSION_1}\r\n\r\n# note\r\n{later}\n{mistyped}\n[1]\n{VERSION_1[:70]}".encode()
    path.write_bytes(text)
    database = JSONDatabase(write(path, PLAIN))
    old, new = database.records()
    assert (old.choices, old.ratio, old.verdict, new) == ({"rows": 2}, 0.5, True, PLAIN)
    assert database.unreadable == 4
    assert path.read_bytes().startswith(text)


def test_the_sketches_keep_the_names_that_records_know():
    released = {"blocked", "dot", "streaming", "tiled", "gpu-tiled", "gpu-rows", "gpu-threads"}
    assert released <= set(SKETCH_NAMES.values())
    # No machine has both of the tiled sketches, which share their name.
    assert len(set(SKETCH_NAMES.values())) == len(SKETCH_NAMES) - 1
    assert [x.sketch_name for x in contexts_of(matmuls(32, 48))] == ["tiled"]


def test_a_folder_may_hold_hidden_files_and_any_ends_of_lines(tmp_path):
    (tmp_path / "._ours.jsonl").write_bytes(b"\0\5\26\7Mac OS X")
    (tmp_path / "ours.jsonl").write_bytes(f"{VERSION_1}\r{VERSION_1}\r".encode())
    assert len(JSONDatabase(tmp_path).records()) == 2


def test_another_kind_of_file_is_left_alone(tmp_path):
    (tmp_path / "indented.json").write_text(json.dumps([json.loads(VERSION_1)], indent=2))
    with pytest.raises(mlfc.OptionError, match="one on each line"):
        JSONDatabase(tmp_path / "indented.json")
    (tmp_path / "wide.jsonl").write_text(VERSION_1, "utf-16")
    with pytest.raises(mlfc.OptionError, match="save it as UTF-8"):
        JSONDatabase(tmp_path / "wide.jsonl")
    path = tmp_path / "model.onnx"
    path.write_bytes(matmuls(4, 4).model().SerializeToString())
    with pytest.raises(mlfc.OptionError, match="does not hold tuning records"):
        JSONDatabase(path)
    with pytest.raises(mlfc.OptionError, match="cannot open the tuning records"):
        mlfc.build(path, records=tmp_path / "absent.jsonl")


@pytest.mark.parametrize("name", ["r.jsonl", "team/folder"])
def test_concurrent_writers_lose_nothing(tmp_path, name):
    script = (
        "import sys; from mlfc.tuning import JSONDatabase, Record\n"
        "print(flush=True); sys.stdin.read(); database = JSONDatabase(sys.argv[1])\n"
        "for n in range(100):\n"
        "    database.commit(Record(sys.argv[2], 't', n, 'f', [0] * 5000, None, {}, []))\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path / name, x], **pipes) for x in "abc"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    for writer in writers:
        with writer:
            assert writer.wait() == 0
    database = JSONDatabase(tmp_path / name)
    assert len({x.key for x in database.records()}) == 300
    assert not database.unreadable
    assert (tmp_path / name).is_dir() == ("folder" in name)


def test_a_verdict_outranks_trials_and_a_trial_alone_needs_a_margin():
    slight, clear = replace(PLAIN, cost=0.97), replace(PLAIN, cost=0.5)
    database = Database([PLAIN, slight, replace(PLAIN, cost=0.1, error="crashed")])
    assert database.top_k(PLAIN.key, 5) == [slight, PLAIN]
    assert database.chosen(PLAIN.key) is None
    database.commit(clear)
    assert database.chosen(PLAIN.key) is clear
    database.commit(last := replace(PLAIN, default=True, verdict=True, time=9))
    database.commit(replace(clear, verdict=True, time=8))
    assert database.chosen(PLAIN.key) is last


def test_records_apply_and_the_unusable_make_one_warning(tmp_path, caplog):
    net = matmuls(32, 48, 16)
    first, second = contexts_of(net)
    good = verdict(first)
    gone = replace(good, kernel="gone", family="gone")
    path = write(tmp_path / "r.jsonl", good, gone, replace(good, target="c"))
    write(path, replace(verdict(second), sketch="forgotten"))
    before = path.read_bytes()
    scheduler = record_scheduler(path, first.target, 1)
    assert scheduler(first.workload.kernel).trace == good.trace
    with caplog.at_level(logging.INFO, "mlfc"):
        net.check(records=path)
    count, warning = caplog.records
    assert "of 2 kernels used a tuning record" in count.message
    assert warning.levelname == "WARNING"
    assert "not applied: 3" in warning.message
    assert path.read_bytes() == before


def test_a_database_serves_as_its_file_does(tmp_path):
    net = matmuls(32, 48)
    record = verdict(*contexts_of(net), rank=-1)
    sources = Database([record]), write(tmp_path / "r.jsonl", record), None
    kept, filed, untuned = (mlfc.build(net.model(), threads=1, records=x) for x in sources)
    assert kept.module.files == filed.module.files != untuned.module.files


def test_a_verdict_for_the_default_follows_the_thread_count_in_any_space():
    net = matmuls(64, 96, rows=64)
    (one,), (four,) = (contexts_of(net, threads=n) for n in (1, 4))
    database = Database([replace(one.record({}, one.default), sketch=None, verdict=True)])
    schedule = record_scheduler(database, four.target, 4)(four.workload.kernel)
    assert schedule.trace == four.default.trace != one.default.trace


def test_a_broken_trace_is_not_applied(tmp_path):
    (context,) = contexts_of(matmuls(32, 48))
    broken = replace(verdict(context), sketch=None, trace=[["split", ["out", "nothing", 2]], 7])
    scheduler = record_scheduler(write(tmp_path / "r.jsonl", broken), context.target, 1)
    assert scheduler(context.workload.kernel).trace == context.default.trace


def test_the_matching_thread_count_is_preferred_and_another_serves(tmp_path):
    net = matmuls(64, 96, rows=64)
    (one,), (four,) = (contexts_of(net, threads=n) for n in (1, 4))
    ours, theirs = verdict(one, 2), verdict(four, 7)
    path, kernel = write(tmp_path / "r.jsonl", theirs), one.workload.kernel
    assert record_scheduler(path, one.target, 1)(kernel).trace == (
        one.sketch.schedule(theirs.choices).trace
    )
    assert record_scheduler(write(path, ours), one.target, 1)(kernel).trace == ours.trace


def test_a_new_shape_borrows_from_the_nearest(tmp_path, caplog):
    assert distance([2, 9], [4, 3]) == 6
    net = matmuls(64, 96, rows=48)
    (new,) = contexts_of(net)
    (near,), (far,) = (contexts_of(matmuls(depth, 96, rows=48)) for depth in (80, 16))
    choices = [x.choices for x in new.candidates[1:3]]
    lent = [replace(verdict(x), choices=y) for x, y in zip((near, far), choices, strict=True)]
    path = write(tmp_path / "r.jsonl", *reversed(lent))
    schedule = record_scheduler(path, new.target, 1)(new.workload.kernel)
    assert schedule.trace == new.sketch.schedule(choices[0]).trace != new.default.trace
    with caplog.at_level(logging.INFO, "mlfc"):
        net.check(records=path)
    assert "1 of them from another shape" in caplog.text
    assert json.loads(path.read_text().splitlines()[0])["version"] == 1
