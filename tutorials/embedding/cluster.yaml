# An imaginary cluster for --explain. Describe your own in the same way.
nodes:
  - {name: head, count: 1, cpus: 4, memory_gb: 16, head: true}
  - {name: gpu, count: 2, cpus: 8, gpus: 1, gpu_memory_gb: 80, memory_gb: 64}
  - {name: inferentia, count: 1, cpus: 4, memory_gb: 16, custom: {neuron_cores: 2}}
