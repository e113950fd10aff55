import pytest

from rampup import Recipe
from rampup.recipe.file import read_settings, recipe_text

BOTH = Recipe(fused=["optimizer", "lookups"])


@pytest.mark.parametrize("parts", [["lookups", "optimizer"], ["optimizer", "lookups", "optimizer"]])
def test_the_same_parts_are_the_same_recipe(parts):
    assert Recipe(fused=parts) == BOTH


@pytest.mark.parametrize("text", [recipe_text(BOTH, ""), "fused: optimizer,lookups", "fused: optimizer, lookups"])
def test_a_file_takes_the_parts_as_a_list_or_as_the_flag_spells_them(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    assert Recipe(**read_settings(tmp_path / "recipe.yaml")) == BOTH
