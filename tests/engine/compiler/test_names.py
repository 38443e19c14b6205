"""Names of files and tensors, as C and C++ compilers see them."""

import re

import onnx
import pytest

import quantkit
from quantkit.engine.compiler.names import identifier
from tests.engine.compiler.toolchain import STRICT, output_of
from tests.engine.models import qdq_model

NAMES = ['*/ #error "x" /*', "class", "9 line\nbreak\\", "图像 é\u202e", "what??/", "a.b", "a_b"]
PROGRAM = """
#include <stdio.h>
#include <unistd.h>
#include "int.h"
#include "1 模型-r.h"
int main(void) {
    static char arena[INT_ARENA_BYTES + MODEL_1_U6A21U578B_R_ARENA_BYTES];
    INT_INPUT_0_TYPE x[INT_INPUT_0_COUNT] = {1.0f, -2.0f}, y[6][2];
    int shape[INT_INPUT_0_RANK] = INT_INPUT_0_SHAPE;
    int status = int_run(arena, x, y[0], y[1], y[2], y[3], y[4], y[5]);
    status |= model_1_u6a21u578b_r_run(arena, x, y[0], y[1], y[2], y[3], y[4], y[5]);
    printf("%d %g %s|%s|%s|%s|%s|%s|%s", shape[0], y[5][1] * INT_OUTPUT_5_SCALE, INT_INPUT_0_NAME, INT_OUTPUT_0_NAME,
           INT_OUTPUT_1_NAME, INT_OUTPUT_2_NAME, INT_OUTPUT_3_NAME, INT_OUTPUT_4_NAME, INT_OUTPUT_5_NAME);
    return status;
}
"""


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("net", "net"),
        ("MobileNet-v2.int8", "MobileNet_v2_int8"),
        ("3d", "model_3d"),
        ("__a__b", "a_b"),
        ("détecteur", "detecteur"),
        ("网", "u7f51"),
        ("*/", "model"),
    ],
)
def test_a_stem_becomes_an_identifier_that_is_not_reserved(stem, name):
    assert identifier(stem) == name


def test_two_models_with_odd_names_link_into_one_c_or_cpp_program(tmp_path):
    outputs = ", ".join(f"float[2] t{index}" for index in range(1, 7))
    copies = " ".join(f"t{index} = Identity(t1)" for index in range(2, 7))
    model = qdq_model(f"(float[2] t0) => ({outputs}) {{ t1 = QDQ<4, 128>(t0) {copies} }}")
    renamed = {f"t{index}": name for index, name in enumerate(NAMES)}
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed[value.name]
    for names in (side for node in model.graph.node for side in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    onnx.checker.check_model(model)
    compiled = [quantkit.compile(model, tmp_path / f"{stem}.o") for stem in ("int", "1 模型-r")]
    assert re.fullmatch(rb"[ -~\n]*", compiled[1].header.read_bytes())
    (tmp_path / "main.c").write_text(PROGRAM, encoding="utf-8")
    for compiler in (["cc", "-std=c99"], ["c++", "-std=c++11", "-x", "c++"]):
        output_of(*compiler, *STRICT, "main.c", "-x", "none", *(each.object_file for each in compiled), cwd=tmp_path)
        assert output_of(tmp_path / "a.out", encoding="utf-8") == "2 -2 " + "|".join(NAMES)
