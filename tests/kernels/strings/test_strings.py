import numpy as np
import pytest
import tensorflow as tf

from jaxops import raw_ops

from oracle import floats, ints, row, strings, table

ODD = strings([b"", b"a\0", b"\xff\xfe a", " Straße ΟΔΟΣ\t", "😀é", b"\xe2\x82", b"0123456789abcdefg" * 5])
GRID = strings([[["a", "b"], ["c", ""]], [["e", "f"], ["g", "h"]]])
BIG = 2**62 + 1

test_hashing = table(
    row("StringToHashBucket", string_tensor=ODD, num_buckets=BIG),
    row("StringToHashBucketFast", input=ODD, num_buckets=BIG),
    row("StringToHashBucketStrong", input=ODD, num_buckets=BIG, key=[-3, 2**40]),
    row("StringToHashBucketStrong", input=ODD, num_buckets=5, key=[1]).fails(),
    row("Fingerprint", data=ODD, method="farmhash64"),
    row("Fingerprint", data=GRID, method="farmhash64"),
    row("Fingerprint", data=floats(2, 3), method="farmhash64"),
    row("Fingerprint", data=floats(2), method="md5").fails(),
)

test_regex = table(
    row("RegexFullMatch", input=ODD, pattern=".*"),
    row("StaticRegexFullMatch", input=ODD, pattern=r"(?i)\s\pL+ .*|A\x00"),
    row("RegexFullMatch", input=ODD, pattern=r"(a)\1").fails(),
    row("RegexReplace", input=ODD, pattern="a*", rewrite=r"<\0>"),
    row("RegexReplace", input=ODD, pattern=r"\b", rewrite=r"p\q"),
    row("RegexReplace", input=ODD, pattern="a", rewrite=r"\1"),
    row("StaticRegexReplace", input=ODD, pattern="(a)|(0)", rewrite=r"\2\\", replace_global=False),
)

test_joining = table(
    row("StringJoin", inputs=[ODD, strings("x"), ODD], separator="\0"),
    row("StringJoin", inputs=[ODD, ODD[:1]]).fails(),
    row("ReduceJoin", inputs=GRID, reduction_indices=[2, 0], separator="-", keep_dims=True),
    row("ReduceJoin", inputs=GRID[:, :0], reduction_indices=1),
    row("ReduceJoin", inputs=GRID, reduction_indices=ints(0)),
    row("ReduceJoin", inputs=GRID, reduction_indices=[0, -3]).fails(),
    row("UnsortedSegmentJoin", inputs=GRID, segment_ids=[[2, 0], [0, 2]], num_segments=3, separator="+"),
    row("UnsortedSegmentJoin", inputs=GRID, segment_ids=[0, 3], num_segments=3).fails(),
    row("StringSplit", input=ODD, delimiter=""),
    row("StringSplit", input=ODD, delimiter="a ^", skip_empty=False),
    row("StringSplit", input=ODD, delimiter="\0 "),
    row("StringSplitV2", input=strings([" a  b ", "a ", ""]), sep="", maxsplit=1),
    row("StringSplitV2", input=ODD, sep="ab"),
    *(
        row(
            "StringNGrams",
            data=ODD,
            data_splits=np.int64([0, 1, 1, 7]),
            separator="|",
            ngram_widths=widths,
            left_pad="<",
            right_pad=">",
            pad_width=padding,
            preserve_short_sequences=True,
        )
        for widths, padding in [([1, 3], -1), ([5], 1), ([2], 0)]
    ),
)

test_editing = table(
    row("StringStrip", input=ODD),
    row("StringLength", input=ODD),
    row("StringLength", input=ODD, unit="UTF8_CHAR"),
    row("StringLower", input=ODD, encoding="utf-8"),
    row("StringUpper", input=ODD, encoding="utf-8"),
    row("StringUpper", input=ODD),
    row("Substr", input=ODD[1:3], pos=[[-2], [1]], len=[[1], [-1]]),
    row("Substr", input=ODD[3:5], pos=-2, len=1, unit="UTF8_CHAR"),
    row("Substr", input=strings("abc"), pos=4, len=1).fails(),
    row("EncodeBase64", input=ODD, pad=True),
    row("DecodeBase64", input=strings(["", "_-8", "YQ==", "YQ"])),
    row("DecodeBase64", input="a+b/").fails(),
)

SPECIAL = np.float32([1.5, np.nan, -np.inf, 1e20, -0.0])

test_formatting = table(
    row("AsString", input=SPECIAL, width=9, fill="0", precision=2),
    row("AsString", input=SPECIAL, shortest=True, fill="+"),
    row("AsString", input=np.complex64([1 + 2j]), scientific=True),
    row("AsString", input=np.int64([-3, 2**60]), width=4, fill="-"),
    row("AsString", input=[True, False]),
    row("AsString", input=strings(["a"]), width=3),
    row("AsString", input=[1], precision=2).fails(),
    row("StringFormat", inputs=[floats(2, 5, 1), ODD, np.float64(1 / 7)], template="%s, %s: %s", summarize=2),
    row("StringFormat", inputs=[ints(2, 0), [True]], template="{}{}", placeholder="{}", summarize=-1),
    row("StringFormat", inputs=[1], template="%s %s").fails(),
)

test_unicode = table(
    row("UnicodeDecode", input=ODD[3:5], input_encoding="utf8", errors="strict"),
    row("UnicodeDecode", input=ODD, input_encoding="UTF-8", errors="strict").fails(),
    row("UnicodeDecode", input=ODD, input_encoding="no such").fails(),
    row("UnicodeDecodeWithOffsets", input=ODD[3:5], input_encoding="UTF-8"),
    row(
        "UnicodeDecodeWithOffsets",
        input=ODD,
        input_encoding="UTF-8",
        errors="ignore",
        replace_control_characters=True,
    ),
    row("UnicodeDecodeWithOffsets", input=ODD, input_encoding="UTF-16", replacement_char=63),
    row("UnicodeDecodeWithOffsets", input=b"\xff" + "é".encode() * 5000, input_encoding="UTF-8"),
    row("UnicodeTranscode", input=ODD, input_encoding="latin1", output_encoding="UTF-32-BE"),
    row(
        "UnicodeTranscode",
        input=strings("日本".encode("shift_jis")),
        input_encoding="shift_jis",
        output_encoding="UTF-8",
    ),
    *(
        row(
            "UnicodeEncode",
            input_values=[65, -1, 0xD83D, 0xFFFF, 0x1F600],
            input_splits=[0, 2, 5],
            output_encoding="UTF-16-BE",
            errors=errors,
        )
        for errors in ("replace", "ignore")
    ),
    row("UnicodeEncode", input_values=[65], input_splits=[0, 2], output_encoding="UTF-8").fails(),
    row("UnicodeScript", input=[-1, 32, 65, 0x301, 0x378, 0x3B1, 0x4E00, 0xD800, 0x10C00, 0x1E4D0, 0x110000]),
)


@pytest.mark.parametrize(
    "pattern", [r"[^a-z ]", r"a*", r"\b", r"^.", r"(b)|(é)", r"\pL+$", "", r"\Qa", r"\C"]
)
def test_a_replacement_in_many_strings(pattern):
    """They take another way than a few do."""
    texts = [b"", b"ab aab", "é béb,".encode(), b"a\xff\xc3b\0a", b"\xed\xa0\x80a\nb"]
    for rewrite in "", r"<\0\\>", r"\2-\1", r"x\y":
        given = {"pattern": pattern, "rewrite": rewrite}
        want = tf.raw_ops.StaticRegexReplace(input=texts, **given).numpy().tolist()
        assert raw_ops.StaticRegexReplace(input=texts, **given).tolist() == want
        assert raw_ops.StaticRegexReplace(input=[texts] * 200, **given).tolist() == [want] * 200


@pytest.mark.parametrize("rewrite", ["", "_", "\\", "é"])
@pytest.mark.parametrize(
    "pattern",
    [
        r"""[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']""",
        r"[a-c\s\d]",
        r"[^a]",
        r"[\W]",
        "[aé]",
        r"[\x80-\xff]",
        "[a][b]",
    ],
)
def test_a_class_of_characters_is_replaced_as_by_the_regex(pattern, rewrite):
    texts = strings([*ODD, bytes(range(256)), b"\xe2a\x82!"])
    given = {"input": texts, "pattern": pattern, "rewrite": rewrite}
    assert (
        raw_ops.StaticRegexReplace(**given).tolist()
        == tf.raw_ops.StaticRegexReplace(**given).numpy().tolist()
    )
