import csv
import datetime
import gzip
import io
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import BuildError
from shardwright.sources.base import load_all
from shardwright.sources.table import csv_file
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.source import TableSource
from tests.support import samples

CLEAN = 'name,size,note\nZoë,1.5,plain\nAl,20.25,"a, b"\n'
ROWS = [
    {"name": "Zoë", "size": 1.5, "note": "plain"},
    {"name": "Al", "size": 20.25, "note": "a, b"},
]
SEMICOLONS = "name;size;note\nZoë;1,5;plain\nAl;20,25;a, b\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", ",\n"),
        "\n\n" + CLEAN.replace("\n", "\n\n,,\n"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        'name, size, note\nZoë, 1.5, plain\nAl, 20.25, "a, b"\n',
        gzip.compress(CLEAN.encode()),
        gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
    ],
    ids=range(15),
)
def test_an_ordinary_file_reads_as_the_clean_one(content, rows):
    assert rows(content) == ROWS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "line 2 is not utf-8.*--encoding", {"encoding": "windows-1252"}),
        ("Report\n\n" + CLEAN, "line 1 .*title.*--skip-rows 2", {"skip_rows": 2}),
        ("Report,,\n" + CLEAN, "line 1 .*title.*--skip-rows 1", {"skip_rows": 1}),
        ("Report, 2024\n" + SEMICOLONS, "line 1 .*title.*--skip-rows 1", {"skip_rows": 1}),
    ],
    ids=range(4),
)
def test_an_ambiguous_file_names_the_option_that_resolves_it(content, message, options, rows):
    with pytest.raises(BuildError, match=rf"table\.csv: {message}"):
        rows(content, on_error="skip")
    assert rows(content, **options) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["名前", "一"])
def test_unmarked_utf16_need_not_start_with_ascii(name, encoding, rows):
    assert rows((f"{name},n\n" + "x,1\n" * 50).encode(encoding)) == [{name: "x", "n": 1}] * 50


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("stored", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_an_explicit_unicode_encoding_needs_no_byte_order(stored, mark, rows):
    for named in {stored, stored[:6]}:
        assert rows((mark + CLEAN).encode(stored), encoding=named) == ROWS


def test_a_truncated_character_is_named_by_line(listing):
    with pytest.raises(BuildError, match="line 3 is not utf-16-le"):
        listing(CLEAN.encode("utf-16")[:-3])


def test_an_explicit_encoding_wins_over_a_byte_order_mark(rows):
    assert rows("ÿþ,n\nx,1\n".encode("latin-1"), encoding="latin-1") == [{"ÿþ": "x", "n": 1}]


def test_a_mark_that_may_separate_thousands_is_never_guessed(rows):
    for content in ('a,b\nx,"1,234"\n', "a;b\nx;1,234\n"):
        with pytest.raises(BuildError, match=r"'b'.*1,234.*--decimal"):
            rows(content)
        assert [rows(content, decimal=mark)[0]["b"] for mark in ".,"] == [1234, 1.234]
    with pytest.raises(BuildError, match=r"'b'.*1\.234.*--decimal"):
        rows("a;b\n0,5;1.234\n")
    assert rows("a;b\n0,5;1,234\n") == [{"a": 0.5, "b": 1.234}]
    assert rows("a,b\nx,1.234\n")[0]["b"] == 1.234


def test_a_missing_header_two_delimiters_and_duplicate_columns_are_named(rows):
    with pytest.raises(BuildError, match=r"line 1 has numbers, such as 5\.1.*--header no"):
        rows("5.1,cat\n4.9,dog\n")
    assert rows("5.1,cat\n", header="no") == [{"column_1": 5.1, "column_2": "cat"}]
    with pytest.raises(BuildError, match=r"by ',' or by ';'\. Pass --delimiter"):
        rows("a;b, EUR\nx;1,5\n")
    with pytest.raises(BuildError, match="two columns 'a'"):
        rows("a,a\n1,2\n")


UTC, NAIVE = datetime.UTC, datetime.datetime(2024, 3, 31, 2, 30, 0, 250)
COLUMNS = [
    (["null", "NA", "", "x"], ["null", "NA", "", "x"]),
    (["1", "NA", "", "null"], [1, None, None, None]),
    (["00123", "456", "7", "8"], ["00123", "456", "7", "8"]),
    (["+4412345", "1", "2", "3"], ["+4412345", "1", "2", "3"]),
    ([str(2**53 + 1), "-1", " 2 ", "0"], [2**53 + 1, -1, 2, 0]),
    ([str(2**53 + 1), "0.5", "2", "0"], [str(2**53 + 1), "0.5", "2", "0"]),
    ([f"{2**53 + 1}.0", "1", "2", "3"], [f"{2**53 + 1}.0", "1", "2", "3"]),
    ([str(2**64), "1", "2", "3"], [str(2**64), "1", "2", "3"]),
    (["1", "0.1", "1e-320", "-inf"], [1.0, 0.1, 1e-320, -math.inf]),
    (["12E345", "1", "2", "3"], ["12E345", "1", "2", "3"]),
    (["true", "FALSE", "", "True"], [True, False, None, True]),
    (["2024-02-29", "", "", ""], [datetime.date(2024, 2, 29), None, None, None]),
    (["2023-02-29", "01/02/2024", "", ""], ["2023-02-29", "01/02/2024", "", ""]),
    (["2024-03-31 02:30:00.00025"] * 4, [NAIVE] * 4),
    (["2024-03-31T02:30:00.00025Z"] * 4, [NAIVE.replace(tzinfo=UTC)] * 4),
    (["٣", "1_000", "0x10", "1"], ["٣", "1_000", "0x10", "1"]),
]


@pytest.mark.parametrize("name", ["tfrecord", "avro"])
def test_each_column_gets_a_type_that_changes_no_value(name, rows):
    lines = zip(*([f"c{n}", *cells] for n, (cells, _) in enumerate(COLUMNS)), strict=True)
    found = rows("".join(",".join(line) + "\n" for line in lines), config=name)
    for number, (_, expected) in enumerate(COLUMNS):
        assert repr([row[f"c{number}"] for row in found]) == repr(expected)


def test_times_keep_their_offset_and_nanoseconds_under_any_zone(tmp_path):
    cells = ["2024-03-31T02:30:00+02:00", "2024-03-31T02:30:00", "2024-03-31T02:30:00.123456789"]
    samples.write_files(tmp_path, {"t.csv": f"a,b,c\n{','.join(cells)}\n".encode()})
    program = (
        "import shardwright, shardwright.builders.table as t\n"
        "path = t.Table(data_dir='.', config='avro').build('t.csv').path\n"
        "print(*(value.isoformat() for value in shardwright.open(path)[0].values()))"
    )
    done = samples.run(
        "/usr/bin/env", "TZ=Europe/Berlin", samples.BIN / "python", "-c", program, cwd=tmp_path
    )
    assert done.stdout.split() == cells


def test_the_type_fits_the_whole_file(build, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_SIZE", 4096)
    lines = "".join(f"{n},,{n},{n}\n" for n in range(5000))
    result = build(f"id,late,real,stray\n{lines}5000,word,0.5,Total\n", num_shards=3)
    found = samples.examples(result)
    assert [row["id"] for row in found] == list(range(5001))
    assert repr(found[7]) == repr({"id": 7, "late": "", "real": 7.0, "stray": "7"})
    assert found[-1] == {"id": 5000, "late": "word", "real": 0.5, "stray": "Total"}
    assert result.notes == (
        "The column 'stray' is text, since it holds 'Total'. To read it as numbers, give its type "
        "in a --schema.",
    )


CELLS = st.text('ab ,;"\r\n\u2028é😀', max_size=8).map(lambda text: f"x{text}")


@settings(max_examples=100)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12),
    st.integers(1, 60),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_a_block_never_starts_within_quotes(tmp_path_factory, table, block_size, encoding):
    out = io.StringIO()
    csv.writer(out).writerows([("a", "b"), *table])
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    path.write_bytes(out.getvalue().encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_file, "BLOCK_SIZE", block_size)
        patch.setattr("shardwright.sources.table.csv_header._SAMPLE_SIZE", 1)
        source = TableSource(str(path), TableOptions(delimiter=","))
        listing = source.list()
    assert [(row["a"], row["b"]) for row in load_all(source, listing)] == table


def test_bad_rows_are_named_by_line_and_can_be_skipped(build):
    content = 'a,b\n1,x\n2\n3,x,y\n4,"x"y\na,b\n5,x\n6,"open\n7,x\n'
    with pytest.raises(
        BuildError, match=r"table\.csv: line 3: it has 1 cells, and the header has 2"
    ):
        build(content)
    result = build(content, on_error="skip")
    assert [row["a"] for row in samples.examples(result)] == [1, 5]
    places = [reason.partition(":")[0] for _, reason in result.skipped]
    assert places == ["line 3", "line 4", "line 5", "line 6", "lines 8 to 9"]


def test_a_first_row_that_is_like_the_others_is_not_taken_for_the_header(rows):
    with pytest.raises(BuildError, match=r"'img1\.jpg'.*--header no"):
        rows("img1.jpg,cat\nimg2.jpg,dog\nimg30.jpg,cat\n")


def test_a_comma_between_commas_is_not_taken_for_a_decimal_mark(rows, tmp_path):
    with pytest.raises(BuildError, match="--decimal"):
        rows('a,b\nx,"4,10"\n')
    (tmp_path / "schema").write_text('{"b": "float64"}')
    with pytest.raises(BuildError, match=r"'1\.5', is not a valid"):
        rows("a;b\nx;1.5\n", decimal=",", schema=str(tmp_path / "schema"))


def test_quotes_can_be_plain_text_or_escaped(rows):
    assert rows('a,b\n1,"say \\"hi\\""\n', escape="\\") == [{"a": 1, "b": 'say "hi"'}]
    with pytest.raises(BuildError, match=r"lines 2 to 3 are one row if quotes.*--quote none"):
        rows('a\tb\n1\t"I went.\n2\tI slept."\n', "t.tsv")
    content = 'a\tb\n"Hi," she said\t1\n'
    with pytest.raises(BuildError, match="--quote none"):
        rows(content, "t.tsv")
    assert rows(content, "t.tsv", quote="none") == [{"a": '"Hi," she said', "b": 1}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty file"),
        (b"a,b\n", "has no rows"),
        (b"<!DOCTYPE html><p>Sign in", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (samples.jpeg(), "not text"),
        (gzip.compress(CLEAN.encode() * 9)[:-12], "truncated"),
    ],
    ids=range(6),
)
def test_what_is_not_a_table_is_named(content, message, build):
    with pytest.raises(BuildError, match=rf"table\.csv.*{message}"):
        build(content)


def test_the_spectrum_of_csv_cases(shared_data, rows, tmp_path):
    cases = sorted((shared_data / "tables/csv-spectrum").glob("*.csv"))
    assert cases
    for case in cases:
        expected = json.loads(case.with_suffix(".json").read_text())
        schema = tmp_path / "schema.json"
        schema.write_text(json.dumps(dict.fromkeys(expected[0], "text")))
        if b"\r" not in case.read_bytes():  # Git may have turned its line ends.
            expected = json.loads(json.dumps(expected).replace("\\r", ""))
        assert rows(case, schema=str(schema)) == expected


def test_the_penguins(shared_data, build):
    result = build(shared_data / "tables/penguins.csv", num_shards=4)
    found = samples.examples(result)
    assert (len(found), result.splits["train"]["shards"]) == (344, 4)
    assert [row["bill_length_mm"] for row in found[2:4]] == [40.3, None]
    assert [row["bill_length_mm_is_null"] for row in samples.through_tfds(result)[2:4]] == [0, 1]


def test_a_first_row_whose_words_recur_below_it_needs_the_option(build):
    pets = "cat,black,Tom\ndog,white,Rex\ncat,white,Kit\ndog,black,Max\n"
    with pytest.raises(BuildError, match=r"'cat' and 'black'.*--header no"):
        build(pets)
    assert not build(pets, header="yes").notes
    words = "word,count\nword,1\n" + "".join(f"w{n},{n}\n" for n in range(200))
    assert not build(words).notes


@pytest.mark.parametrize(
    "content",
    [
        "good,Loved it\nbad,Dull\ngood,A gem\n",
        "Loved it, good\nDull, bad\nA gem, good \n",
        "good,NA\nbad,1\ngood,2\n",
        "1,Ann\n2,Bo\n3,Cy\n",
        "Ann,1,2\nBo,3,4\n",
        "?,Private,Male\n1,Private,Female\n2,State,Female\n",
        "clip_a.wav,hello world\nclip_b.wav,good bye\n",
        "a.pdf,one\nb.pdf,two\n",
        "http://a.example/x,one\nhttps://b.example/y,two\n",
        "True,hello\nFalse,bye\n",
        "Ann,1990,2015\nBo,1985,2001\n",
    ],
)
def test_a_first_row_that_may_be_data_needs_the_option(content, listed_rows):
    with pytest.raises(BuildError, match=r"its first row has .*--header no"):
        listed_rows(content)
    assert len(listed_rows(content, header="no")) == content.count("\n")
    assert len(listed_rows(content, header="yes")) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        "id,spam\n1,spam\n2,ham\n",
        "path,cat\nx.jpg,cat\ny.png,dog\n",
        "country,2019,2020\nFR,5,6\nDE,7,8\n",
        "0,1,kind\n0.5,1.5,a\n2.5,3,b\n",
        "age,7\n30,1\n40,2\n",
        "file.name,text\na.wav,one\nb.wav,two\n",
        "true,guess\nFalse,True\nFalse,False\n",
        pytest.param("text,category\n" + "t,a\nu,b\n" * 250 + "v,category\n", id="one stray"),
    ],
)
def test_a_first_row_that_cannot_be_data_is_the_header(content, listing):
    found = listing(content)
    assert [field.name for field in found.fields] == content.partition("\n")[0].split(",")
    assert not found.notes


@pytest.mark.parametrize("cell", ["padded\0", "\0", "a\0b", "fixed" + "\0" * 40])
def test_a_nul_stays_in_its_cell(cell, listed_rows):
    assert listed_rows(f"n,t\n1,{cell}\n2,x\n") == [{"n": 1, "t": cell}, {"n": 2, "t": "x"}]


@pytest.mark.parametrize(
    ("cell", "declared", "value"),
    [
        *((f"1{gap}200{gap}000", "int64", 1_200_000) for gap in " \u00a0\u202f'"),
        ("-1 200.5", "float64", -1200.5),
        ("[0.5, 0.25]", {"list": "float64"}, [0.5, 0.25]),
        ('{"k": 1}', {"map": "int64"}, {"k": 1}),
    ],
)
def test_text_that_a_schema_could_read_gets_a_note(
    cell, declared, value, listing, listed_rows, tmp_path
):
    content = f"a;b\n1;{cell}\n"
    others = "2;35\n" * 3 if isinstance(declared, str) else ""
    [note] = listing(content + others).notes
    assert repr(cell) in note
    assert "--schema" in note
    assert listed_rows(content + others)[0]["b"] == cell
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"a": "int64", "b": declared}))
    assert listed_rows(content, schema=str(schema)) == [{"a": 1, "b": value}]


def test_a_spreadsheets_serial_dates_get_a_note(listing):
    notes = listing("orderDate,paid_at,salary,birth date\n45293,45293.5,45293,19900101\n").notes
    assert [note.split("'")[1] for note in notes] == ["orderDate", "paid_at"]


@pytest.mark.parametrize("header", ["a,b", '"a","b"'])
def test_the_header_of_a_joined_file_is_not_a_row(header, build):
    with pytest.raises(BuildError, match="line 3: it repeats the header"):
        build(f"\ufeff{header}\nx,y\n" * 2)


def test_a_backslash_that_escapes_nothing_is_kept(rows):
    found = rows('a,b,c\nC:\\temp,"\\\\\\"\\d",\\N\nx\\,y,,1\n', escape="\\")
    assert [list(row.values()) for row in found] == [["C:\\temp", '\\"\\d', None], ["x,y", "", 1]]


def test_what_only_looks_like_a_type_stays_text(rows, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_SIZE", 1)
    monkeypatch.setattr("shardwright.sources.table.csv_header._SAMPLE_SIZE", 1)
    table = [["9999-12-31 00:00", "\u0130nf", "\x1c2"], ["2024-01-01 00:00:00.1234567", "1", "1"]]
    found = rows("a,b,c\n" + "".join(",".join(row) + "\n" for row in table))
    assert [list(row.values()) for row in found] == table


def test_json_in_a_cell_is_read_as_strictly_as_a_line_of_it(build, tmp_path):
    (tmp_path / "schema").write_text('{"a": "json"}')
    content = f'a\n"{{""k"": 1, ""k"": 2}}"\n1e999\n{"[" * 5000}\n[1]\n'
    result = build(content, schema=str(tmp_path / "schema"), on_error="skip", delimiter=",")
    assert samples.examples(result) == [{"a": [1]}]


@pytest.mark.parametrize("block_size", [1, 1000])
def test_a_lone_return_never_adds_a_row_to_one_column(block_size, listed_rows, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_SIZE", block_size)
    monkeypatch.setattr("shardwright.sources.table.csv_header._SAMPLE_SIZE", 1)
    with pytest.raises(BuildError, match="line 2 ends in a lone CR"):
        listed_rows("text\nhello\rthere\nx\n")
    for end in ("\n", "\r", "\r\n", "\r\r\n"):
        found = listed_rows(end.join(["text", '"a\rb\nc"', "x", ""]))
        assert found == [{"text": "a\rb\nc"}, {"text": "x"}]
