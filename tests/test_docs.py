import ast
import hmac
import os
import re
import sys
from importlib import import_module

from tests.processes import ROOT, require_executable, run_command
from workers.settings import Settings

SOURCES = [path for package in ("mcif", "model_core", "workers", "service") for path in (ROOT / package).rglob("*.py")]


def read_page(name):
    return (ROOT / "docs" / name).read_text()


def extract_examples(language):
    return re.findall(rf"```{language}\n(.*?)```", read_page("integration.md"), re.DOTALL)


def test_integration_guide_examples_run(service, tmp_path):
    require_executable("curl")
    environment = os.environ | {"URL": service.url, "KEY": "any", "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    script = "\n".join(extract_examples("bash"))
    assert '"succeeded"' in run_command("bash", "-ec", script, env=environment, cwd=tmp_path)
    assert (tmp_path / "seg.dcm").read_bytes()[128:132] == b"DICM"
    client, verifier = extract_examples("python")
    client_output = run_command(sys.executable, "-c", client, env=environment, cwd=tmp_path)
    assert sorted(client_output.split()[::3]) == ["left", "right"]
    exec(verifier, namespace := {})
    headers = {"MCIF-Timestamp": "1", "MCIF-Signature": f"sha256={hmac.new(b'key', b'1.{}', 'sha256').hexdigest()}"}
    assert [namespace["is_signed"](headers, body, "key") for body in (b"{}", b"[]")] == [True, False]


def find_warning_codes(path):
    """Yield the `code` of each `AnalysisWarning(...)` call in a source file, whether a literal or a module constant."""
    for call in ast.walk(ast.parse(path.read_text())):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "AnalysisWarning":
            code = next(keyword.value for keyword in call.keywords if keyword.arg == "code")
            if isinstance(code, ast.Constant):
                yield code.value
            elif isinstance(code, ast.Name) and code.id.isupper():
                yield getattr(import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)), code.id)


def test_documented_warnings_match_source():
    first_cells = re.findall(r"^\| (`.*?) \|", read_page("errors.md").partition("## Warnings")[2], re.MULTILINE)
    source_codes = {code for path in SOURCES for code in find_warning_codes(path)}
    assert set(re.findall(r"\w+", " ".join(first_cells))) == source_codes


def test_every_setting_is_documented():
    page = read_page("operations.md")
    assert {name for name in Settings.model_fields if f"`MCIF_{name.upper()}`" not in page} == set()


def list_anchors(path):
    """Return the anchor of each heading, as GitHub derives it."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target_path = path.parent / (target or path.name)
            assert target_path.exists(), (path.name, target)
            assert not anchor or anchor in list_anchors(target_path), (path.name, anchor)
