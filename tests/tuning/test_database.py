import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from conrod import InputError
from conrod.tuning.database import Database, Finding, Machine

HERE = Machine("here", 2)

# The first format, which every release must read. Never edit this.
FORMAT_1 = """
    PRAGMA application_id = 1131311716; PRAGMA user_version = 1;
    CREATE TABLE winners (hardware TEXT NOT NULL, threads INTEGER NOT NULL, problem TEXT NOT NULL,
        choice TEXT NOT NULL, ratio REAL NOT NULL, PRIMARY KEY (hardware, threads, problem));
    CREATE TABLE trials (hardware TEXT NOT NULL, threads INTEGER NOT NULL, release TEXT NOT NULL, problem TEXT NOT NULL,
        choice TEXT NOT NULL, outcome TEXT NOT NULL, ratio REAL,
        PRIMARY KEY (hardware, threads, release, problem, choice));
    INSERT INTO winners VALUES ('here', 2, 'p', 'a', 0.9);
    INSERT INTO trials VALUES ('here', 2, '0.1.0', 'p', 'a', 'timed', 0.9);
    INSERT INTO trials VALUES ('here', 2, '0.1.0', 'p', 'b', 'wrong', NULL);
"""


def scripted(script):
    def make(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
        return path

    return make


def spoiled(change):
    return lambda path: path.write_bytes(change(scripted(FORMAT_1)(path).read_bytes()))


FAULTS = {
    "newer": (scripted(FORMAT_1 + "PRAGMA user_version = 2;"), "format 2, from a newer Conrod"),
    "foreign": (scripted("CREATE TABLE notes (text);"), "another program's"),
    "text": (lambda path: path.write_text("notes\n" * 100), "not a database"),
    "one byte": (lambda path: path.write_text("\n"), "not a database"),
    "cut short": (spoiled(lambda data: data[:-5000]), "malformed|damaged"),
    "overwritten": (spoiled(lambda data: data[:-4096] + b"\xff" * 4096), "malformed|damaged"),
    "no table": (scripted(FORMAT_1 + "DROP TABLE trials;"), "no such table"),
}


def test_the_first_format_opens(tmp_path):
    with Database(scripted(FORMAT_1)(tmp_path / "a?b#c%20.db")) as database:
        assert database.winners(HERE) == {"p": "a"}
        assert database.winners(Machine("here", 1)) == database.winners(Machine("there", 2)) == {}
        assert database.trials(HERE, "0.1.0", "p") == {"a": Finding("timed", 0.9), "b": Finding("wrong")}


@pytest.mark.parametrize("create", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_or_passed_over_and_never_changed(tmp_path, fault, create):
    (make, message), path = FAULTS[fault], tmp_path / "bad.db"
    make(path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"bad.db: .*({message})"):
        Database(path, create=create)
    with Database(path, create=create, forgiving=True) as database:
        database.crown(HERE, "q", "c", 0.5)
        assert database.winners(HERE) == {"q": "c"}
    assert path.read_bytes() == before


def test_a_value_of_the_wrong_type_is_damage(tmp_path):
    path = scripted(FORMAT_1 + "UPDATE winners SET choice = x'00';")(tmp_path / "bad.db")
    with Database(path) as database, pytest.raises(InputError, match="damaged"):
        database.winners(HERE)
    with Database(path, forgiving=True) as database:
        assert database.winners(HERE) == {}


def test_only_a_plain_file_will_do(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("pipe", "not a database"), (".", "not a database"), ("missing", "No such file")]:
        with pytest.raises(InputError, match=message):
            Database(tmp_path / name)
    assert os.listdir(tmp_path) == ["pipe"]


def test_merging_keeps_the_greater_gain_in_either_order(tmp_path):
    with Database(tmp_path / "a", create=True) as a, Database(tmp_path / "b", create=True) as b:
        for database, name, ratios in [(a, "a", {"p": 0.8, "q": 0.9}), (b, "b", {"p": 0.9, "q": 0.7, "r": 0.9})]:
            for problem, ratio in ratios.items():
                database.crown(HERE, problem, name, ratio)
            database.record(HERE, "1", "p", [(name, Finding("timed", 0.8))])
        assert [a.merge(b), b.merge(a), a.merge(b), a.merge(a)] == [(2, 1), (1, 1), (0, 0), (0, 0)]
        assert a.winners(HERE) == b.winners(HERE) == {"p": "a", "q": "b", "r": "b"}
        assert a.trials(HERE, "1", "p").keys() == {"a", "b"}


def test_withdrawing_spares_a_successor():
    with Database(None) as database:
        database.crown(HERE, "p", "new", 0.5)
        database.withdraw(HERE, [("p", "old")])
        assert database.winners(HERE) == {"p": "new"}


def test_writers_that_start_together_lose_nothing(tmp_path):
    def write(writer):
        with Database(tmp_path / "new" / "shared.db", create=True) as database:
            for number in range(10):
                database.crown(HERE, f"{writer} {number}", "a", 0.5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    with Database(tmp_path / "new" / "shared.db") as database:
        assert len(database.winners(HERE)) == 40


def test_a_writer_that_is_killed_leaves_the_file_whole(tmp_path):
    path = scripted(FORMAT_1)(tmp_path / "killed.db")
    program = """if True:
        import os, signal, sqlite3, sys
        db = sqlite3.connect(sys.argv[1])
        db.execute("PRAGMA cache_size = 1")
        db.executemany("INSERT INTO winners VALUES ('here', 2, ?, 'x', 1)", ([str(n) * 50] for n in range(2000)))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGKILL
    assert (tmp_path / "killed.db-journal").exists()
    with Database(path) as database:
        assert database.winners(HERE) == {"p": "a"}
