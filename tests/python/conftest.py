from collections.abc import Iterator

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_silent(capfd: pytest.CaptureFixture[str], request: pytest.FixtureRequest) -> Iterator[None]:
    torch.manual_seed(0)
    yield
    # Whatever printed, the compiled part included. PyTorch's compiler has notes of its own.
    if "compile" not in request.node.name:
        assert capfd.readouterr() == ("", "")
