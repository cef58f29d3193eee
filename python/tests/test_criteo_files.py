"""The DLRM example's reader, on files as they are published and passed on."""

import bz2
import gzip
import importlib
import lzma
import math

import pytest
from support import ROOT

HEADER = ["Id", "Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
ROWS = [
    [str(n % 2), str(n), "", *["7"] * 11, f"0a1b2c3{n % 2}", *["68fd1e64"] * 24, ""]
    for n in range(6)
]
NATIVE = "".join("\t".join(row) + "\n" for row in ROWS)
KAGGLE = "".join(",".join(row) + "\n" for row in [HEADER, *(["9", *row] for row in ROWS)])
CLEAN = [
    (n % 2, [n, None, *[7] * 11], [0x0A1B2C30 + n % 2, *[0x68FD1E64] * 24, -1]) for n in range(6)
]
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/dlrm")

    def read(content, suffix=""):
        path = tmp_path / f"day[0]{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [
            (label, [None if math.isnan(count) else count for count in counts], keys)
            for label, counts, keys in importlib.import_module("criteo").rows(path)
        ]

    return read


@pytest.mark.parametrize("clean", [NATIVE, KAGGLE], ids=["native", "kaggle"])
def test_the_way_a_file_was_saved_changes_nothing(read, clean):
    for variant in [
        clean,
        clean.replace("\n", "\r"),
        "\ufeff" + clean.replace("\n", "\r\n \r\n"),
        clean.replace("\t\n", "\t\t\n").replace("\n1\t", "\n1E+00\t"),
        clean.upper().rstrip("\n"),
        clean.replace(",", ";").replace("\t\n", "\n"),
        clean.replace("68fd1e64", '"68fd1e64"'),
        clean.replace(",,", ",NA,").replace(",\n", ",NULL\n"),
        f"Clicks of the week\n# by day\n{clean},,,\n",
    ]:
        assert read(variant) == CLEAN, variant
    assert read(clean * 2) == CLEAN * 2


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_gives_the_clean_result_unless_it_is_cut(read, suffix):
    first, second = (PACKERS[suffix](part.encode()) for part in (NATIVE[:500], NATIVE[500:]))
    assert read(PACKERS[suffix](KAGGLE.encode()), suffix) == read(first + second, suffix) == CLEAN
    for cut in [first[:20], first[:-1], first + second[:20], first + second[:-1]]:
        with pytest.raises(ValueError, match="cut short or damaged"):
            read(cut, suffix)


def test_any_title_may_stand_above_a_header(read):
    for title in ["Clicks", "2024", "Label,what was clicked", "sep=,", "Clicks,2024" + "," * 39]:
        assert read(f"{title}\n{KAGGLE}") == CLEAN, title
    for separator in ";\t:":
        assert read(f"sep=,\n{KAGGLE}".replace(",", separator)) == CLEAN, separator


def test_a_damaged_first_sample_is_not_taken_for_a_title(read):
    first, rest = NATIVE.split("\n", 1)
    for line in [f"x{first}", f"#N/A{first[1:]}", first[:5], first[20:], first[-14:], "Clicks"]:
        with pytest.raises(ValueError, match=":1: "):
            read(f"{line}\n{rest}")
    with pytest.raises(ValueError, match=":2: expected 41 fields, found 1"):
        read(KAGGLE.replace("\n", "\nnot a row\n", 1))


def test_words_tell_categories_apart_as_numbers_do(read):
    worded = KAGGLE.replace("0a1b2c30", "label").replace("0a1b2c31", '"Zürich, 12:30"')
    rows = read(worded)
    assert [(*row[:2], row[2][1:]) for row in rows] == [(*row[:2], row[2][1:]) for row in CLEAN]
    keys = [row[2][0] for row in rows]
    assert keys == keys[:2] * 3
    assert read(worded.replace("ü", "u\u0308")) == rows
    trimmed = NATIVE.replace("68fd1e64", "red")
    assert read(trimmed.replace("\t\n", "\n")) == read(trimmed)
    short = NATIVE.replace("68fd1e64\t\n", "\t\n")
    assert read(short.replace("\t\n", "\n")) == read(short)
    assert -(2**63) <= min(keys) < max(keys) < -1


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("", "", "has no samples"),
        ("+1 3:1 7:1\n", "", ":1: this is LIBSVM's form"),
        (gzip.compress(NATIVE.encode()), "", "end its name in .gz"),
        (NATIVE.encode("utf-16"), "", "save it as UTF-8"),
        (b"", ".tar.gz", "an archive of files"),
        (KAGGLE.replace("Label,", ""), "", ":1: the header has no column Label"),
        (KAGGLE.replace("Id,", "C3,"), "", ":1: the header has the column C3 more than once"),
        (KAGGLE.replace("0a1b2c31", "1.2E+07"), "", ":3: C1 is .* a spreadsheet has rounded"),
        (KAGGLE.replace(",7,", ",inf,"), "", ":2: I3 must be empty or a number"),
        (KAGGLE.replace(",7,", ",1.382,"), "", ":2: I3 is '1.382': write counts whole"),
        (KAGGLE.replace("0a1b2c31", '"two\nlines"'), "", ":3: a quote is not closed"),
        (NATIVE[:-5], "", ":6: expected 40 fields, found 39"),
        (NATIVE + "-1" + NATIVE[1:], "", ":7: the labels have both 0 and -1"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_the_cause(read, content, suffix, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, suffix)
