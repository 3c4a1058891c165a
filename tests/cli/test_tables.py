from jtp_dist.runtime.terminal import table


def test_tags_that_look_like_numbers_stay_text_and_numbers_stand_to_the_right():
    assert table(("tag", "n", "CTI"), [("007", 12, 0.5), ("1e5", None, 1.0)]).splitlines() == [
        "tag   n    CTI",
        "007  12  0.500",
        "1e5   -  1.000",
    ]


def test_wide_combining_and_control_characters_keep_the_columns_aligned():
    assert table(("tag", "why"), [("狐狐", "a"), ("e\u0301", ""), ("\x1b\n", " b")]).splitlines() == [
        "tag     why",
        "狐狐    a",
        "e\u0301",
        "\\x1b\\n   b",
    ]


def test_a_table_without_rows_is_its_header():
    assert table(("tag", "n"), []) == "tag  n"
