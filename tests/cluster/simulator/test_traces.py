import pytest

from shoal.cluster.simulator.traces import TraceRequest, read_trace
from shoal.engine.errors import SetupError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-05 11:59:59.5000000,1200,7\n2024-03-05 12:00:01.0000000,30,9\n"
MOONCAKE = (
    '{"timestamp": 2500, "input_length": 30, "output_length": 9, "hash_ids": [4]}\n'
    '{"timestamp": 1000, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "trace").write_text(text, encoding="utf-8")
        return read_trace(tmp_path / "trace")

    return read


def test_mooncake_is_sorted_and_starts_at_zero(read):
    assert read(MOONCAKE) == [TraceRequest(0, 1200, 7, (0, 1, 2)), TraceRequest(1.5, 30, 9, (4,))]


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        f"```csv\n{AZURE}```\n",
        AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        AZURE.replace(",", "\t").lower(),
        AZURE.replace("1200", '"1,200"').replace(",30", ", 30.0"),
        f"\ufeff[Exported on Monday],,\n\n{AZURE},,\n{HEADER}",
        AZURE.replace("05 ", "05T").replace("000000,", "Z,"),
        AZURE.replace("12:00:01.0000000", "13:00:01+01:00"),
        AZURE.replace("2024-03-05", "3/5/24").replace("5000000", "5 AM").replace(".0000000", " PM"),
        AZURE.replace("2024-03-05", "25.03.2024"),
        "Generated Tokens,note,timestamp,context_tokens\n7,x,10,1200\n9,,11.5,30\n",
    ],
)
def test_azure_is_read_as_spreadsheets_save_it(read, text):
    assert read(text) == [TraceRequest(0, 1200, 7), TraceRequest(1.5, 30, 9)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE + "2024-03-05 12:00:02,many,1", "line 4: 'many' is not a number"),
        (AZURE + "2024-03-05 12:00:02,-1,1", "line 4: .*not a count"),
        (AZURE + "2024-03-05 12:00:02,5", "line 4: GeneratedTokens or output_length is missing"),
        (AZURE + "2024-03-05 12:00:02,1,200,5", "line 4: 4 cells under a header of 3"),
        (AZURE + "59:59.5,5,5", "line 4: '59:59.5' is not a time"),
        (HEADER + "1/2/2024 10:00,5,5\n1/3/2024 10:00,5,5", "line 3: .*day first or month first"),
        (MOONCAKE + '{"timestamp": 1', "line 3: not valid JSON"),
        (MOONCAKE.replace("2500", "NaN"), "line 1: 'nan' is not a number"),
        (MOONCAKE.replace("[4]", "4"), "line 1: hash_ids is not a list"),
        ("TIMESTAMP,ContextTokens\n1,2", "line 2: GeneratedTokens .* is missing"),
        (HEADER, "holds no requests"),
        ("a,b\n1,2", "holds no requests"),
    ],
)
def test_a_fault_names_its_line_and_cause(read, text, message):
    with pytest.raises(SetupError, match=message):
        read(text)
