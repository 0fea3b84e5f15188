import os
import secrets

import pytest


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """Yield the location of an empty store."""
    if request.param == "sqlite":
        yield str(tmp_path / "state" / "store.sqlite3")
        return
    url = os.environ.get("DECLAIM_TEST_POSTGRES_URL")
    if not url:
        pytest.skip("needs a PostgreSQL server: run under .ci/postgres.sh")
    psycopg = pytest.importorskip("psycopg")
    schema = f"test_{secrets.token_hex(8)}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        yield f"{url}?options=-csearch_path%3D{schema}&application_name={schema}"
        connection.execute(f"DROP SCHEMA {schema} CASCADE")
