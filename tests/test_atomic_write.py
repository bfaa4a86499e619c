"""A file is replaced whole, or not at all."""

import pytest

from trl_ext.atomic_write import atomic_write


def test_an_interrupted_draft_leaves_the_file_as_it_was(tmp_path):
    file = tmp_path / "results.json"
    with atomic_write(file) as draft:
        draft.write_text("first")
    with pytest.raises(KeyboardInterrupt), atomic_write(file) as draft:  # noqa: PT012
        draft.write_text("sec")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"results.json": "first"}
