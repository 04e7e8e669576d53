import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from streamspot.storage.sqlite import Schema


def test_simultaneous_connections_create_one_database(tmp_path):
    schema = Schema("test", b"test", 1, "CREATE TABLE numbers (number);", "WAL")
    barrier = threading.Barrier(4, timeout=60)

    def count_rows(path):
        barrier.wait()
        with contextlib.closing(schema.connect(path, create=True)) as database:
            return database.execute("SELECT count(*) FROM numbers").fetchone()

    with ThreadPoolExecutor(4) as executor:
        for number in range(10):
            paths = [tmp_path / f"{number}.sqlite3"] * 4
            assert list(executor.map(count_rows, paths)) == [(0,)] * 4
