import functools
import json
import shutil

import pytest

from support.checkpoints import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is a shared folder, which no test may change."""
    parent = tmp_path_factory.mktemp("families")
    return functools.partial(tiny_checkpoint, parent_folder=parent)


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a family's checkpoint, with keys of config.json dropped or set."""

    def edit(family, drop=(), **changes):
        folder = shutil.copytree(tiny(family), tmp_path / family, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        kept = {key: value for key, value in config.items() if key not in drop}
        (folder / "config.json").write_text(json.dumps(kept | changes))
        return folder

    return edit
