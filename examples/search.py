"""Your own search system as the retriever. Set `retrieval.address=examples.search:search`."""

import re
import sqlite3

database = sqlite3.connect(":memory:", check_same_thread=False)
database.execute("create virtual table pages using fts5(title, text)")
database.executemany(
    "insert into pages values (?, ?)",
    [("Refunds", "Refunds are paid within 14 days."), ("Shipping", "Parcels leave the depot on Mondays.")],
)


def search(query: str, k: int) -> list[dict[str, str]]:
    """Returns up to `k` passages, best first."""
    terms = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) or '""'
    rows = database.execute(
        "select rowid, title, text from pages where pages match ? order by rank limit ?", (terms, k)
    )
    return [{"id": str(row), "title": title, "text": text} for row, title, text in rows]
