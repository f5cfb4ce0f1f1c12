import re
import runpy
from pathlib import Path

import pytest
from support.onnx_suite import RANDOM, load_cases, run_case
from support.refusals import assert_refusals

from fuseline import FuselineError


@pytest.mark.slow
def test_node_suite_has_no_wrong_result_and_no_new_refusal():
    refused, wrong = set(), {}
    for name, case in load_cases().items():
        try:
            run_case(case)
        except FuselineError:
            refused.add(name)
        except AssertionError as error:
            wrong[name] = str(error)
    print(f"{len(load_cases()) - len(refused) - len(wrong)} of {len(load_cases())} cases pass")
    assert not {name: error for name, error in wrong.items() if not RANDOM.match(name)}
    assert_refusals(refused, Path(__file__).with_name("refused_cases.txt"))


def test_operator_table_is_current():
    root = Path(__file__).parents[2]
    page = (root / "docs/operators.md").read_text(encoding="utf-8")
    rendered = runpy.run_path(str(root / "tools/onnx_operator_table.py"))["render"]()
    if re.findall(r" of (\d+)\)", page)[0] != re.findall(r" of (\d+)\)", rendered)[0]:
        pytest.skip("the installed onnx has other operators than the one that the table was made with")
    assert page == rendered
