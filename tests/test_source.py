"""Rules on the source that import-linter cannot state."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest

PACKAGES = ("api", "cli", "shared", "worker")


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)


def test_no_file_imports_another_in_a_circle_even_for_its_types(graph):
    imports = [(one, other) for one in graph.modules for other in graph.find_modules_directly_imported_by(one)]
    assert [(one, other) for one, other in imports if graph.chain_exists(other, one)] == []


def test_every_package_that_is_imported_is_declared(graph):
    def plain(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [name for extra, names in project["optional-dependencies"].items() if extra != "dev" for name in names]
    declared, owners = set(map(plain, project["dependencies"] + extras)), packages_distributions()
    imported = {module for module in graph.modules if "." not in module} - {*PACKAGES, *sys.stdlib_module_names}
    assert [module for module in imported if declared.isdisjoint(map(plain, owners.get(module, [module])))] == []
