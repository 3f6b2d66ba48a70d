import json

import pytest

from shoal.cluster.json_lines import json_records
from shoal.engine.text.files import read_lines

RECORDS = [{"prompt": "é\u2028\x85", "nested": {"ids": [1, 2]}}, {"prompt": "two"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return list(json_records(read_lines(tmp_path / "file")))


@pytest.mark.parametrize(
    "data",
    [
        LINES.rstrip().encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        f"# a comment\n{LINES}".encode("utf-8-sig"),
        LINES.replace("\n", ",\n").encode(),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode(),
    ],
)
def test_records_are_read_however_they_were_saved(tmp_path, data):
    assert [record for _, record in read(tmp_path, data)] == RECORDS


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"prompt": "cut', "Unterminated string"),
        (b"{", "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_spoils_only_itself(tmp_path, bad, cause):
    first, (number, error), last = read(tmp_path, b'{"n": 1}\n\n' + bad + b'\n{"n": 2}\n')
    assert (first, number, last) == ((1, {"n": 1}), 3, (4, {"n": 2}))
    assert cause in str(error)
