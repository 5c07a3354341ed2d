"""Rewrites the manual's lists of operators from their traits and rules. With --check, only compares."""

import sys
from pathlib import Path

import onnx

from onnx2jax.core.registry import INTERNAL, OPERATORS
from onnx2jax.files.opsets import NEWEST, OLDEST
from onnx2jax.pulse import dispatch
from onnx2jax.runtime.tags.padding import base as padding

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- tools/operators_page.py writes from here. -->", "<!-- It writes up to here. -->"
NOTES = {
    "elementwise": "elementwise",
    "host": "runs on the host",
    "random": "takes `rng=`",
    "bounded": "takes `bounds=`",
}
ELEMENTWISE = "The operators that are [marked elementwise](operators.md#supported-operators)"
LEGEND = "So do those below. Names in italics are not of the domain `ai.onnx`."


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
    if learnt := dict.fromkeys(name for form in forms.values() for name in form.learns):
        notes.append(f"learns {' '.join(f'`{name}`' for name in learnt)}")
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


def listing(groups):
    """A paragraph for each title, of the operators that pass its test."""
    for title, test in groups.items():
        keys = [
            key for key, forms in OPERATORS.items() if key[0] != INTERNAL and any(map(test, forms.values()))
        ]
        standard = {name for domain, name in keys if not domain}
        others = {name for domain, name in keys if domain} - standard
        yield f"**{title}:** {', '.join([*sorted(standard), *(f'*{name}*' for name in sorted(others))])}."


def keeps_axes(op):
    return not op.elementwise and callable(op.axes)


def what_streams():
    yield f"{ELEMENTWISE} stream. {LEGEND}"
    yield from listing(
        {
            "If they treat each frame separately, as a softmax over channels does": keeps_axes,
            "Along time, as a running value": lambda op: op.monoid is not None,
            "Along time, for the uses in the table above": lambda op: op.function in dispatch.RULES,
        }
    )


def what_handles_padding():
    def ignores_padding(op):
        return keeps_axes(op) and op.neutral is not None

    def needs_separate_axis(op):
        return keeps_axes(op) and op.neutral is None

    yield f"{ELEMENTWISE} handle padding. {LEGEND}"
    yield from listing(
        {
            "Along any axis": ignores_padding,
            "Along an axis whose items they treat separately, such as the batch": needs_separate_axis,
            "Along other axes too, except in the cases below": lambda op: op.function in padding.RULES,
        }
    )


def main():
    pages = {"operators.md": tables, "streaming.md": what_streams, "varying-sizes.md": what_handles_padding}
    for name, blocks in pages.items():
        old = (DOCS / name).read_text(encoding="utf-8")
        new = "\n\n".join([old.partition(START)[0] + START, *blocks(), END + old.partition(END)[2]])
        if "--check" not in sys.argv:
            (DOCS / name).write_text(new, encoding="utf-8")
        elif new != old:
            sys.exit(f"docs/{name} is out of date. Run: python -m tools.operators_page")


if __name__ == "__main__":
    main()
