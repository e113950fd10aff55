from rampup import Recipe
from rampup.runs.results import Description, Machine, Measurement
from rampup.techniques.registry import all_techniques
from rampup.tuning.probe import _spread_over, speed_options, winners


def test_compiling_is_chosen_only_where_it_repays_its_start_up():
    plain = Measurement(settings={}, samples_per_second=1000)
    compiled = Measurement(settings={"compile": True}, samples_per_second=2000, startup_seconds=30)
    assert [winners(plain, [compiled], samples) for samples in (50_000, 500_000)] == [{}, {"compile": True}]


def test_a_gpu_is_probed_for_its_own_techniques():
    machine = Machine.model_construct(gpus=1, cores=8, precisions=["fp32", "tf32", "fp16", "bf16"])
    workload = Description.model_construct(machine=machine, tunable=["compile", "cuda_graphs"], decodes_rows=False)
    options = [option for _, option in speed_options(all_techniques(), workload, Recipe(), run_seconds=30)]
    assert options == [{"precision": "tf32"}, {"precision": "bf16"}, {"cuda_graphs": True}]


def test_several_devices_share_the_cores_that_one_had_for_its_workers():
    assert _spread_over({"workers": 32, "threads": 4, "fused": True}, cores=8) == {"workers": 7, "fused": True}


def test_a_prototype_that_accumulates_on_a_gpu_is_probed_with_fewer_activations():
    machine = Machine.model_construct(gpus=1, cores=8, precisions=["fp32"])
    workload = Description.model_construct(machine=machine, tunable=["checkpoint_activations"], decodes_rows=False)
    options = [option for _, option in speed_options(all_techniques(), workload, Recipe(micro_batch_size=2), 30)]
    assert options == [{"checkpoint_activations": True, "micro_batch_size": 8}]
