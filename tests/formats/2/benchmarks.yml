{"systems": {"cpu": {"devices-ids": [0], "cpu": true}}, "benchmarks": {"ncf": {"workload": "ncf", "seconds": 0.2, "repeats": 1, "params": {"factors": 2}}}}
