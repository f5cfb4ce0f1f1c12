import re
import runpy
from pathlib import Path

import pytest
from support.onnx_suite import RANDOM, load_cases, run_case

from fuseline import FuselineError

LEAST_PASSES = 2100


@pytest.mark.slow
def test_node_suite_has_no_wrong_result():
    passed, wrong = 0, {}
    for name, case in load_cases().items():
        try:
            run_case(case)
            passed += 1
        except FuselineError:
            continue
        except AssertionError as error:
            wrong |= {} if RANDOM.match(name) else {name: str(error)}
    print(f"{passed} of {len(load_cases())} cases pass")
    assert not wrong
    assert passed >= LEAST_PASSES


def test_operator_table_is_current():
    root = Path(__file__).parents[2]
    page = (root / "docs/operators.md").read_text(encoding="utf-8")
    rendered = runpy.run_path(str(root / "tools/onnx_operator_table.py"))["render"]()
    if re.findall(r" of (\d+)\)", page)[0] != re.findall(r" of (\d+)\)", rendered)[0]:
        pytest.skip("the installed onnx has other operators than the one that the table was made with")
    assert page == rendered
