from pathlib import Path

from benchmarks import record

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = record.parse((DOCS / record.RESULTS).read_text(encoding="utf-8"))


def test_the_docs_tables_are_those_of_the_stored_results():
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        assert record.with_tables(text, RESULTS) == text


def test_a_new_result_replaces_its_row_and_keeps_the_others(tmp_path):
    (tmp_path / record.RESULTS).write_bytes((DOCS / record.RESULTS).read_bytes())
    (tmp_path / "page.md").write_text("<!-- rates: job -->\n| stale |\n\n| another table |\n")
    job = next(result for result in RESULTS if result.name == "job")
    record.record(tmp_path, [job.model_copy(update={"ratio": 1.25})])
    lines = (tmp_path / "page.md").read_text().splitlines()
    assert [line.split(" | ")[:2] for line in lines[3:5]] == [["| job", "jtp3"], ["| job", "hydra35"]]
    assert "1.25x" in lines[3] and lines[5:] == ["", "| another table |"]
    assert len(record.parse((tmp_path / record.RESULTS).read_text())) == len(RESULTS)
