"""Which tests `./dev test` need not repeat after its sanitized run."""

from tools.dev.results import read_report, wholly_passed

PYTEST = """<testsuite>
<testcase classname="tests.cli.good_test" name="test_one[a/b.c]"/>
<testcase classname="tests.cli.skips_test" name="test_one"/>
<testcase classname="tests.cli.skips_test" name="test_two"><skipped message="why"/></testcase>
<testcase classname="tests.cli.fails_test" name="test_one"><failure/></testcase>
</testsuite>"""


def test_a_skip_a_failure_or_a_crash_has_its_file_or_binary_run_again(tmp_path):
    (tmp_path / "pytest.xml").write_text(PYTEST)
    (tmp_path / "c.xml").write_text('<testsuite><testcase classname="s" name="t"/></testsuite>')
    cases = [
        *read_report("pytest", tmp_path / "pytest.xml", None),
        *read_report("//tests:good_test", tmp_path / "c.xml", None),
        *read_report("//tests:leaks_test", tmp_path / "c.xml", "FAILED"),
    ]
    assert wholly_passed(cases) == {"tests/cli/good_test.py", "//tests:good_test"}
