"""Reading word vectors as the public files and their users' copies hold them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgg_jax import SggError
from sgg_jax.data.word_vectors import read_word_vectors


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "glove.txt"

    def written_and_read(content, *names):
        path.write_bytes(content)
        return read_word_vectors(path, names)

    return written_and_read


def test_word_vectors_fall_back_to_the_longest_word(read):
    table = read(b"the 9 9\nman 1 2\ntraffic 3 4\nlight 5 6\n", "Man", "traffic light", "zebra")
    np.testing.assert_array_equal(table, [[1, 2], [3, 4], [np.nan, np.nan]])


@pytest.mark.parametrize(
    "odd",
    [
        b"light bulb 9 9", b"light 2 9 9", b"caf\xe9 9 9", b"light\xc2\xa0 9 9", b"light\xe9 9 9",
        b"dog 1 x", b"3 2",
    ],
)  # fmt: skip
@pytest.mark.parametrize("lines", [b"%s\nman 1 2 \nlight 3 4 \n", b"man\t1 2\r\n%s\r\nlight 3 4"])
def test_an_odd_line_that_no_class_needs_is_ignored(read, odd, lines):
    assert read(lines % odd, "man", "light").tolist() == [[1, 2], [3, 4]]


def test_a_token_with_a_space_serves_its_own_name_only(read):
    table = read(b"man 1 2\ntraffic light 5 6\n", "traffic light", "traffic")
    np.testing.assert_array_equal(table, [[5, 6], [np.nan, np.nan]])


def test_accents_and_spaces_may_be_spelled_either_way(read):
    content = "cafe\u0301 1 2\nman\xa03\xa04\nn\xe9e 5 6\n".encode()
    assert read(content, "caf\xe9", "man", "ne\u0301e").tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_word2vec_header_is_no_vector(read):
    assert read(b"1 2\n1 5 6\n", "1").tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"dog 1", "expected 2 numbers, but found 1"),
        (b"dog 1 2 3", "expected 2 numbers, but found 3"),
        (b"dog 1 x", "'x' is not a finite number"),
        (b"dog 1 nan", "'nan' is not"),
        (b"dog 1 1e39", "'1e39' is not"),
        (b"dog 1 1_0", "'1_0' is not"),
        (b"dog 1 2\xff", "'2\ufffd' is not"),
        pytest.param(b"dog 1 " + b"x" * 9999, "'x{20}' is not", id="long"),
    ],
)
def test_a_bad_word_vector_names_its_line(read, line, cause):
    with pytest.raises(SggError, match=f"glove.txt:2: the vector for 'dog': {cause}"):
        read(b"man 1 2\n%s\n" % line, "man", "dog")


@pytest.mark.parametrize("content", [b"", b"man 0,5 0,25\n", "man 1 2\n".encode("utf-16")])
def test_a_file_of_another_kind_is_refused(read, content):
    with pytest.raises(SggError, match=r"glove.txt: holds no word vectors; expected UTF-8"):
        read(content, "man")


@settings(max_examples=100)
@given(st.integers(0, 12), st.integers(0, 12), st.binary(max_size=12))
def test_damage_to_one_line_changes_no_other_vector(read, start, length, noise):
    line = b"light 0.5 -4"
    line = line[:start] + noise + line[start + length :]
    try:
        table = read(b"3 2\nman 1 2\n%s\ndog 5 6\n" % line, "man", "light", "dog")
    except SggError as error:
        assert "glove.txt:3: the vector for 'light'" in str(error)
    else:
        assert table[::2].tolist() == [[1, 2], [5, 6]]
        assert np.isfinite(table[1]).all() or np.isnan(table[1]).all()
