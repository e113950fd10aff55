import pytest

from rampup.launch.slots import Slot, slots_for

ONE_RANK = {"gpus": 0, "devices": 1, "nodes": 1, "threads": 1, "most_here": 8, "most_nodes": 1}


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr("rampup.launch.slots.core_ids", lambda: [2, 3, 6, 7])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        ({"threads": 2}, [Slot(0, (2, 3)), Slot(1, (6, 7))]),
        ({"most_here": 2}, [Slot(0, (2, 3)), Slot(1, (6, 7))]),
        ({"gpus": 4, "devices": 2}, [Slot(0, (2, 3), ("4", "5")), Slot(1, (6, 7), ("6", "7"))]),
        ({"nodes": 2, "most_nodes": 5}, [Slot(0, first_node=0), Slot(1, first_node=2)]),
        ({"threads": 4}, []),
        ({"gpus": 1}, []),
    ],
)
def test_slots_share_no_core_no_gpu_and_no_node(room, expected):
    assert slots_for(**ONE_RANK | room) == expected
