"""The engine on the files of each .tflite target, against LiteRT."""

import pytest

from quantkit import Engine
from tests.engine.models import sessions
from tests.targets.tflite.blocks import BLOCKS, block, written
from tests.targets.tflite.cases import samples


@pytest.mark.slow
@pytest.mark.parametrize("target", ["litert", "acl", "ethos-u"])
def test_a_transformer_is_one_program_that_is_as_accurate_as_litert(target, tmp_path):
    file = written(block(BLOCKS["transformer"]), samples(4), tmp_path, target=target)
    engine = Engine(tmp_path / "m.tflite", 1)
    assert sessions(engine.inspect()) == 0
    assert file.sqnr_db(engine.run(None, file.feed)) > max(file.sqnr_db() - 1.5, 15)


def test_a_scale_for_each_token_gives_what_litert_gives(tmp_path):
    file = written(block(BLOCKS["convnext"]), samples(4), tmp_path, target="litert")
    engine = Engine(tmp_path / "m.tflite", 1)
    assert "by row" in [layer.path for layer in engine.inspect().layers]
    assert abs(file.sqnr_db(engine.run(None, file.feed)) - file.sqnr_db()) < 0.5
