import tracemalloc

import lmdb
import pytest

from rampup import InputError
from rampup.readers.images.caffe2 import read_lmdb
from rampup.readers.protobuf import message_class
from rampup.readers.sessions.schema import read_schema

Record = message_class("Record", 'field { name: "tensors" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }')
LABEL = b"\x20\x01"  # field 4, a varint: 1


def save(folder, *values):
    with lmdb.open(str(folder), map_size=2**26) as database, database.begin(write=True) as writing:
        for row, value in enumerate(values):
            writing.put(bytes([row]), value)


def test_opening_a_database_reads_its_labels_and_not_its_images(tmp_path):
    image = b"\x32\x80\x80\x80\x04" + bytes(2**23)  # field 6, of 8 MiB
    save(tmp_path, Record(tensors=[image, LABEL]).SerializeToString())
    tracemalloc.start()
    try:
        read_lmdb(tmp_path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**22


@pytest.mark.parametrize("value", [b"", b"text", b"\x0a\xff", b"\x0a\x7fshort", b"\x0a\x02" + LABEL])
def test_a_value_that_is_not_an_image_and_a_label_is_refused(tmp_path, value):
    save(tmp_path, value)
    with pytest.raises(InputError, match="not an image and a label"):
        read_lmdb(tmp_path)


def test_a_schema_whose_feature_has_no_name_is_refused(tmp_path):
    (tmp_path / "schema.pbtxt").write_text("feature { type: INT }")
    with pytest.raises(InputError, match="has no name"):
        read_schema(tmp_path / "schema.pbtxt")
