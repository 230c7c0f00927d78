import pytest

from tests.needs import require
from tests.updater.nodes import Node, is_running


@pytest.fixture
def node(tmp_path):
    require(is_running("self"), "needs /proc")
    node = Node(tmp_path / "a home")
    yield node
    node.close()
