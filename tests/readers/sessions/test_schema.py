import json

import pytest

from rampup import InputError
from rampup.readers.sessions.schema import Feature, read_schema

TEXT = r"""
# Written by hand
feature {
  name: "a/b-list"
  value_count { min: 2 max: 20 }
  int_domain: { name: "x", min: 1, max: 51998 is_categorical: true }
  annotation { tag: "item_id" tag: ["list", 'Tags.CATEGORICAL'] extra_metadata { value: "\n\"#}{\021" } }
}
feature < name: "price" float_domain { max: 1.5e3 } annotation { } >
"""
JSON = {
    "feature": [
        {"name": "a/b-list", "intDomain": {"max": "51998"}, "annotation": {"tag": ["item_id", "list", "categorical"]}},
        {"name": "price", "floatDomain": {"max": 1500}},
    ]
}


@pytest.mark.parametrize("content", [TEXT, TEXT.replace("\n", "\r\n"), json.dumps(JSON)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_forms_give_the_same_features(tmp_path, content, encoding):
    (path := tmp_path / "schema").write_bytes(content.encode(encoding))
    items = Feature("a/b-list", frozenset({"item_id", "list", "categorical"}), 51998)
    assert read_schema(path) == [items, Feature("price", frozenset(), None)]


def test_a_file_that_is_cut_short_inside_a_feature_is_refused(tmp_path):
    for length in range(TEXT.index("}\nfeature <")):
        (tmp_path / "schema").write_text(TEXT[:length])
        with pytest.raises(InputError, match="schema=none"):
            read_schema(tmp_path / "schema")
