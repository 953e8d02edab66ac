"""The project's own rules: imports run one way, every option has help, and the docs' links lead somewhere."""

import ast
import re
from pathlib import Path

import pytest
from runs import ROOT

from arealite.config.options import walk
from experiments import EXPERIMENTS
from launcher.serve import ServeConfig

LAYERS = ["launcher", "experiments", "evaluation", "arealite"]
ROLES = [f"arealite.{name}." for name in ("manager", "rollout", "training")]
DEPRECATED_IMPORTS = ("megatron.core.models.gpt.",)
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}
CONFIGS = [ServeConfig, *(module.Config for module in EXPERIMENTS.values())]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".") for alias in node.names)


def is_allowed(module, imported):
    ours, theirs = module.partition(".")[0], imported.partition(".")[0]
    if imported.startswith(DEPRECATED_IMPORTS):
        return False
    if theirs == "megatron":
        return module.startswith("arealite.training.megatron.")
    if module.startswith(tuple(ROLES)) and imported.startswith(tuple(ROLES)):
        return module.split(".")[1] == imported.split(".")[1]
    return theirs not in LAYERS or LAYERS.index(theirs) >= LAYERS.index(ours)


def test_imports_run_one_way():
    assert [(name, one) for name, tree in TREES.items() for one in imports_of(tree) if not is_allowed(name, one)] == []


def test_every_option_has_help():
    assert [option.key for config in CONFIGS for option in walk(config) if not option.help] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_docs_link_to_what_exists(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = Path(page.parent, target) if target else page
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
