# Standard models by name, beside programs that are not rampup's:
#
#     rampup bench examples/outside_programs.yml
#
# Any program that prints its speed can be timed. Switch on those that you have, and give their paths.
systems:
  one-device:
    devices-ids: [0]

benchmarks:
  quartznet:
    workload: quartznet
    seconds: 1
    repeats: 1
    params:
      size: [tiny]
      batch-size: [8]

  # A TensorFlow or MXNet script is timed in the same way as this one, which needs only Python.
  script:
    command: python -m timeit --unit=usec --number {loops} 'sorted(range(1000))'
    params:
      loops: [1000]
    metrics:
      microseconds: 'best of \d+: ([\d.]+) usec'

  tensorflow:
    active: false
    command: python tf_cnn_benchmarks.py --model=resnet50 --batch_size={batch-size} --num_gpus={NB_CUDA_DEVICES}
    params:
      batch-size: [64, 128]
    metrics:
      samples_per_second: 'total images/sec: ([\d.]+)'

  kaldi:
    active: false
    command: >-
      batched-wav-nnet3-cuda2 --config=model/conf/online.conf --max-batch-size={batch-size}
      model/final.mdl model/HCLG.fst scp:wav.scp ark:/dev/null
    params:
      batch-size: [100, 400]
    metrics:
      times_real_time: 'RealTimeX: ([\d.]+)'

  faster-transformer:
    active: false
    command: bin/bert_example {batch-size} 12 128 12 64 1 0  # BERT-base on 128 tokens, in fp16
    params:
      batch-size: [8, 32]
    metrics:
      milliseconds: 'FT-CPP-time ([\d.]+) ms'
