import json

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
    def read(text, *arguments):
        (tmp_path / "trace").write_text(text, encoding="utf-8")
        return read_trace(tmp_path / "trace", *arguments)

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
        (AZURE + "#VALUE!,5,5", "line 4: '#VALUE!' is not a time"),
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


AZURE_NAMES = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE_NAMES = ("timestamp", "input_length", "output_length")
LAYOUTS = ["azure csv", "azure json", "mooncake csv", "mooncake json"]


def trace_of(times, layout, time_name=None):
    names = AZURE_NAMES if "azure" in layout else MOONCAKE_NAMES
    names = (time_name or names[0], *names[1:])
    if "json" in layout:
        return "\n".join(json.dumps(dict(zip(names, (t, 5, 5), strict=True))) for t in times)
    return "\n".join([",".join(names), *(f'"{time}",5,5' for time in times)])


def arrivals(requests):
    return pytest.approx([request.arrival_s for request in requests], abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        'timestamp,input_length,output_length,hash_ids\n0,1200,7,"[0, 1, 2]"\n1500,30,9,[4]',
        "timestamp;input_length;output_length;hash_ids\n0;1.200;7;0 1 2\n1.500;30;9;4",
        'timestamp,input_length,output_length,hash_ids\n0,1200,7,0|1|2\n"1,500",30,9,4',
        ",timestamp,input_length,output_length,hash_ids/0,hash_ids/1,hash_ids/2\n"
        "0,1000.0,1200,7,0,1,2\n1,2500.0,30,9,4,,",
    ],
)
def test_mooncake_as_csv_keeps_its_milliseconds_and_its_prefixes(read, text):
    assert read(text) == read(MOONCAKE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("times", "reading"),
    [
        ([1700158546.5, 1700158549.552], "seconds"),
        ([1700158546500, 1700158549552], "milliseconds"),
        (["1,700,158,546,500", "1,700,158,549,552"], "milliseconds"),
        ([1700158546500000, 1700158549552000], "microseconds"),
        ([1700158546500000000, 1700158549552000000], "nanoseconds"),
        ([45246.75, 45246.75 + 3.052 / 86400], "days"),
        (["2023-11-16T18:15:46.5Z", "2023-11-16T18:15:49.552Z"], "dates and times"),
    ],
)
def test_a_date_tells_its_own_unit(read, caplog, layout, times, reading):
    notes = []
    assert arrivals(read(trace_of(times, layout), None, notes.append)) == [0, 3.052]
    assert (notes, caplog.text) == ([f"Timestamps: read as {reading}."], "")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_unit_may_be_named_in_the_file_and_the_option_beats_it(read, layout):
    assert arrivals(read(trace_of([0, 3052000], layout, "Timestamp (us)"))) == [0, 3.052]
    assert arrivals(read(trace_of([0, 3.052], layout, "timestamp_s"))) == [0, 3.052]
    assert arrivals(read(trace_of([0, 3052], layout, "timestamp_s"), "ms")) == [0, 3.052]


def test_a_mark_separates_thousands_if_only_that_keeps_the_rows_in_order(read):
    assert arrivals(read(trace_of([990, 999, "1,002"], "azure csv"))) == [0, 9, 12]
    assert arrivals(read(trace_of([0, 1, "1,002"], "azure csv"))) == [0, 1, 1.002]


@pytest.mark.parametrize(
    ("times", "layout", "unit", "last_s"),
    [
        ([0, 1, 3.052], "mooncake csv", "s", 3.052),
        ([0, 3052], "azure json", "ms", 3.052),
        ([45246.5, 45246.51], "azure csv", "days", 864),
        ([5 * 10**13, 5 * 10**13 + 10**9], "azure csv", "ns", 1),
        ([0, 3 * 10**9], "azure csv", "ns", 3),
    ],
)
def test_an_unclear_unit_is_refused_until_it_is_given(read, times, layout, unit, last_s):
    with pytest.raises(SetupError, match=r"line \d: .*--time-unit"):
        read(trace_of(times, layout))
    assert read(trace_of(times, layout), unit)[-1].arrival_s == last_s


@pytest.mark.parametrize(
    ("times", "layout", "last_s"),
    [
        ([0, 3052], "azure csv", 3052),
        ([45246.5, 45248], "azure csv", 1.5),
        ([0, 3.052], "mooncake json", 0.003052),
        ([0, 3052000], "mooncake json", 3052),
    ],
)
def test_an_unlikely_pace_in_the_usual_unit_gets_a_warning(read, caplog, times, layout, last_s):
    assert read(trace_of(times, layout))[-1].arrival_s == last_s
    assert "--time-unit" in caplog.text


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["1.70016E+12", "1.70016E+12"], "line 2: .*lost its last digits"),
        ([1700158546, 1700158549552], "line 3: .*in one unit"),
        ([0, "2024-03-05 12:00:02"], "line 3: .*not a number"),
    ],
)
def test_timestamps_that_cannot_be_right_are_refused(read, times, message):
    with pytest.raises(SetupError, match=message):
        read(trace_of(times, "azure csv"))


LOG = (
    "Shoal is ready {at last}\n"
    '{"time": "2026-03-05T12:00:03.000+00:00", "request_id": "a", "model": "m", "tenant": "t", '
    '"duration_s": 1.5, "prompt_tokens": 1200, "completion_tokens": 7, "hash_ids": [5, 6]}\n'
    '{"time": "2026-03-05T12:00:03.500+00:00", "request_id": "b", "duration_s": 0.0}\n'
    '[pod/gateway] {"time": "2026-03-05T12:00:04.000+00:00", "request_id": "c", "model": "m", '
    '"duration_s": 4, "prompt_tokens": 61, "completion_tokens": 8, "prompts": 2, "choices": 2}\n'
)


def test_a_request_log_is_read_among_the_server_s_other_output(read):
    notes = []
    sizes = [TraceRequest(0, length, 2) for length in (30, 30, 31, 31)]
    assert read(LOG, None, notes.append) == [*sizes, TraceRequest(1.5, 1200, 7, (5, 6), "t")]
    assert "2 of its 3 calls" in notes[0]


def test_one_model_of_a_log_is_replayed(read):
    log = LOG.replace('"m", "tenant"', '"other", "tenant"')
    assert len(read(log, None, print, ["other"])) == 1
    with pytest.raises(SetupError, match=r"several models .*--model"):
        read(log)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG[:-20], "line 4: not valid JSON"),
        (LOG.replace('"choices": 2', '"choices": 1e9'), "line 4: .*out of range"),
        (LOG.replace("12:00:03.000", "noon"), "line 2: .*not a time"),
        (LOG.replace("prompt_tokens", "other"), "no call in it reached a model"),
    ],
)
def test_a_damaged_log_is_refused_by_line(read, log, message):
    with pytest.raises(SetupError, match=message):
        read(log)
