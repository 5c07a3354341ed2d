"""Rewrites the tables at the end of docs/operators.md from the registry. With --check, only compares."""

import sys
from pathlib import Path

import onnx

from onnx2jax.core.registry import INTERNAL, OPERATORS
from onnx2jax.files.opsets import NEWEST, OLDEST

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- tools/operators_page.py writes the rest of this page. -->"
NOTES = {"host": "runs on the host", "random": "takes `rng=`", "bounded": "takes `bounds=`"}


def first_versions():
    """The opset that brought in each operator of the standard."""
    first = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        key = (schema.domain, schema.name)
        first[key] = min(first.get(key, schema.since_version), schema.since_version)
    return first


def row(domain, name, first):
    forms = OPERATORS.get((domain, name), {})
    notes = [note for trait, note in NOTES.items() if any(getattr(form, trait) for form in forms.values())]
    if domain in NEWEST and (domain, name) not in first:
        notes.append("ONNX Runtime's extension")
    since = max(first.get((domain, name), 1), min(forms, default=1), 1 if domain else OLDEST)
    return f"| {name} | {since} | {', '.join(notes)} |"


def tables():
    first = first_versions()
    supported = {*OPERATORS, ("", "Constant")}  # the loader turns a Constant into a stored tensor
    for domain in sorted({domain for domain, _ in supported} - {INTERNAL}):
        names = sorted(name for owner, name in supported if owner == domain)
        lacking = sorted(name for owner, name in first.keys() - supported if owner == domain)
        newest = f", up to opset {NEWEST[domain]}" if domain in NEWEST else ""
        yield f"### {domain or 'ai.onnx'}"
        yield f"Operators: {len(names)}{newest}." + (
            f" Not supported: {', '.join(lacking)}." if lacking else ""
        )
        rows = [row(domain, name, first) for name in names]
        yield "\n".join(["| Operator | From opset | Notes |", "|---|---|---|", *rows])


def main():
    old = PAGE.read_text(encoding="utf-8")
    new = "\n\n".join([old.partition(MARK)[0] + MARK, *tables()]) + "\n"
    if "--check" not in sys.argv:
        PAGE.write_text(new, encoding="utf-8")
    elif new != old:
        sys.exit("docs/operators.md is out of date. Run: python tools/operators_page.py")


if __name__ == "__main__":
    main()
